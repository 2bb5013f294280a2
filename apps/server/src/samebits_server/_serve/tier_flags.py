"""The flags of `samebits serve` for the host and storage cache tiers, and for prefill/decode disaggregation."""

import argparse
import os

from .._errors import CommandError
from .._flag_types import positive, size


def add_tier_flags(parser: argparse.ArgumentParser) -> None:
    # Each of these is stored under the name of its field in EngineOptions or TierOptions.
    flag = parser.add_argument_group("cache tiers", "A SIZE is a number of bytes, such as 512M or 4G.").add_argument
    flag("--host-cache", type=size, metavar="SIZE", help="host memory for KV and snapshots together (default: none)")
    flag(
        "--store",
        metavar="URL",
        default=os.environ.get("SAMEBITS_STORE") or None,
        help="persistent storage: a folder, or a file://, redis:// or valkey:// URL (default: $SAMEBITS_STORE)",
    )
    flag(
        "--store-size",
        type=size,
        metavar="SIZE",
        help="the store's size limit (default: 16G for a folder, and Redis's own maxmemory)",
    )
    flag("--staging", type=size, metavar="SIZE", help="buffers for store reads and writes (default: 512M)")
    flag(
        "--write-policy",
        choices=["through", "back"],
        help="write a block to the lower tiers at once, or on eviction (default: through)",
    )
    flag("--write-timeout", type=positive, metavar="S", help="how long to wait for a stuck write (default: 10)")
    flag(
        "--prefetch-threshold",
        type=int,
        metavar="N",
        help="look in the store if at least this many tokens are unmatched (default: 256)",
    )
    flag("--prefetch-rate", type=positive, metavar="N", help="the most store lookups per second (default: 200)")
    flag("--prefetch-timeout", type=positive, metavar="S", help="the timeout of a store lookup or read (default: 3)")

    flag = parser.add_argument_group("disaggregation", "Both roles need a common --store.").add_argument
    flag(
        "--role",
        choices=["prefill", "decode"],
        help="prefill long prompts for decode servers, or hand them off to prefill servers",
    )
    flag("--prefill-url", action="append", metavar="URL", help="a prefill server; may be given several times")
    flag(
        "--prefill-threshold",
        type=int,
        default=1024,
        metavar="N",
        help="hand off prompts with at least this many uncached tokens (default: 1024)",
    )
    flag(
        "--prefill-timeout",
        type=positive,
        default=10.0,
        metavar="S",
        help="how long a prefill server may be silent (default: 10)",
    )


def check_role(arguments: argparse.Namespace) -> None:
    if arguments.role is not None and arguments.store is None:
        raise CommandError(f"--role {arguments.role} needs a --store that the other side shares")
    if (arguments.role == "decode") != bool(arguments.prefill_url):
        raise CommandError("--role decode and --prefill-url need each other")
