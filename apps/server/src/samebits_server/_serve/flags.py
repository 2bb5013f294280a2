"""The flags of `samebits serve`. The engine checks the ranges of its own options."""

import argparse
import datetime
import os
from pathlib import Path

from .._errors import CommandError
from .._flag_types import adapter, count, origins, size
from .._limits import QUEUE, REPLY_TOKENS, REQUEST_MEMORY, TOP_LOGPROBS
from .image_flags import add_image_flags, resolve_image_flags
from .tier_flags import add_tier_flags, check_role

DEFAULT_MODEL = "Qwen/Qwen3.5-0.8B"
FALLBACK_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_serve_flags(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument_group("model").add_argument
    flag(
        "positional_model",
        nargs="?",
        type=_not_blank,
        metavar="MODEL",
        help=f"a folder, a GGUF file, or a hub name with an optional :TAG such as :Q4_K_M (default: {DEFAULT_MODEL})",
    )
    flag("--model", type=_not_blank, help="another way to give MODEL")
    flag("--revision", type=_not_blank, help="the branch, tag or commit of a model on the hub")
    flag("--max-model-len", type=int, metavar="N", help="lower the context length, of a prompt and its output together")
    flag(
        "--served-model-name",
        action="extend",
        nargs="+",
        type=_not_blank,
        metavar="NAME",
        help="the names that /v1/models lists; replies carry the first (default: MODEL)",
    )

    flag = parser.add_argument_group("HTTP").add_argument
    flag("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    flag("--port", type=int, default=8000, help="0 picks a free one (default: %(default)s)")
    flag(
        "--api-key",
        metavar="KEY",
        type=_key,
        default=os.environ.get("SAMEBITS_API_KEY") or None,
        help="require this key on every route but /health and / (default: $SAMEBITS_API_KEY)",
    )
    flag(
        "--allowed-origins",
        action="extend",
        nargs="+",
        type=origins,
        default=[],
        metavar="ORIGIN",
        help="web pages that may call the server, such as https://app.example or '*'; loopback origins always may",
    )
    flag(
        "--max-queued",
        type=count,
        default=QUEUE,
        metavar="N",
        help="answer 429 once this many choices are waiting or running (default: %(default)s)",
    )
    flag(
        "--request-memory",
        type=_memory,
        default=REQUEST_MEMORY,
        metavar="SIZE",
        help="the memory that the prompts and replies of all open requests may take (default: 4G)",
    )
    flag(
        "--max-reply-tokens",
        type=count,
        default=REPLY_TOKENS,
        metavar="N",
        help="the most tokens in one reply, counting each choice and each listed alternative (default: %(default)s)",
    )
    flag(
        "--drain-timeout",
        type=count,
        default=30,
        metavar="S",
        help="how long open requests may run after SIGTERM (default: 30)",
    )

    flag = parser.add_argument_group("sampling").add_argument
    flag(
        "--generation-config",
        choices=["auto", "none"],
        default="none",
        help="auto takes the defaults for temperature, top_p and the like from the checkpoint (default: %(default)s)",
    )
    flag(
        "--max-logprobs",
        type=_logprob_limit,
        default=TOP_LOGPROBS,
        metavar="N",
        help="the most alternatives that a request may list for each token; -1 for no limit (default: %(default)s)",
    )

    flag(
        "--logprobs-mode",
        choices=["raw_logprobs", "processed_logprobs"],
        default="raw_logprobs",
        help="processed_logprobs are taken after penalties, temperature, top_k and top_p (default: %(default)s)",
    )

    flag = parser.add_argument_group("adapters and live weights").add_argument
    flag(
        "--allow-weight-updates",
        action="store_true",
        help="let clients pause the server, abort replies, and load weights and adapters from its file system",
    )
    flag(
        "--lora-modules",
        action="extend",
        nargs="+",
        type=adapter,
        default=[],
        metavar="NAME=PATH",
        help="LoRA adapters in PEFT's format; a request chooses one by its `model`",
    )
    flag("--max-loras", type=int, metavar="N", help="the most adapters in one batch (default: 8)")
    flag("--max-lora-rank", type=int, metavar="N", help="the highest rank of an adapter (default: 64)")
    flag(
        "--enable-lora", action="store_true", help="has no effect, since adapters need no flag; vLLM's scripts give it"
    )

    # Each of these is stored under the name of its field in EngineOptions.
    flag = parser.add_argument_group("engine", "Defaults depend on the machine's cores and free memory.").add_argument
    flag("--device", choices=["cpu", "cuda"], help="where the model runs (default: a GPU, if there is one)")
    flag(
        "--attention",
        choices=["triton", "flashinfer"],
        help="the GPU attention back end; flashinfer is not batch-invariant",
    )
    flag("--gdn", choices=["recurrent", "chunked"], help="the GPU kernel for Gated DeltaNet layers (default: chunked)")
    flag("--enforce-eager", dest="cuda_graphs", action="store_false", help="on a GPU, capture no CUDA graphs")
    flag(
        "--no-async-scheduling",
        dest="async_scheduling",
        action="store_false",
        help="on a GPU, wait for a step's tokens before queuing the next step",
    )
    flag(
        "--quantize",
        choices=["int4", "int8", "fp8"],
        help="quantise float weights as they load; this changes the fingerprint",
    )
    flag("--threads", type=int, metavar="N", help="threads for the CPU kernels")
    flag("--chunk-tokens", type=int, metavar="N", help="the token budget of one step of chunked prefill")
    flag("--paced-tokens", type=int, metavar="N", help="the most prompt tokens in a step that also decodes")
    flag("--max-running", type=int, metavar="N", help="the most sequences in a batch")
    flag("--kv-tokens", type=int, metavar="N", help="the size of the KV cache, which also caps the context length")
    flag(
        "--snapshots",
        type=int,
        metavar="N",
        help="recurrent states that the prefix cache holds, beyond those of running requests",
    )
    flag("--no-prefix-cache", dest="prefix_cache", action="store_false", help="turn the prefix cache off")
    flag(
        "--fork-token",
        type=int,
        metavar="ID",
        help="in /v1/completions, snapshot a prompt before this token's last occurrence among its final 16",
    )

    flag = parser.add_argument_group("speculative decoding", "None of these changes an output.").add_argument
    flag("--speculate", choices=["mtp", "ngram"], help="draft with the model's MTP module, or by n-gram lookup")
    flag("--draft-tokens", type=int, metavar="N", help="the longest draft (default: 3 for mtp, 11 for ngram)")
    flag(
        "--fixed-drafts",
        dest="adaptive_drafts",
        action="store_false",
        help="do not shorten drafts that are mostly rejected",
    )

    flag = parser.add_argument_group(
        "parallelism", "The server starts its ranks, unless it runs under torchrun."
    ).add_argument
    flag("--pipeline-parallel", type=int, metavar="N", help="pipeline stages, which each hold some of the layers")
    flag("--tensor-parallel", type=int, metavar="N", help="ranks in a stage, which each hold a shard of its layers")
    flag("--decode-context-parallel", type=int, metavar="N", help="ranks that each hold an Nth of every sequence's KV")
    flag("--rank-timeout", type=float, metavar="S", help="a rank that is silent this long counts as dead (default: 60)")

    add_image_flags(parser)
    add_tier_flags(parser)

    flag = parser.add_argument_group("chat templates").add_argument
    flag(
        "--template", "--chat-template", type=Path, metavar="FILE", help="a chat template to use instead of the model's"
    )
    flag(
        "--inline-system",
        choices=["in-place", "hoist"],
        help="where a system message in mid-chat goes; hoist moves it to the start, which misses the prefix cache "
        "(default: in-place)",
    )
    flag(
        "--date",
        type=_date,
        metavar="YYYY-MM-DD",
        help="today's date, for templates that print it (default: a fixed day)",
    )


def resolve_flags(arguments: argparse.Namespace) -> None:
    """Refuse flags that contradict each other, and fill in what follows from them. Nothing slow is imported."""
    if arguments.positional_model is not None:
        if arguments.model not in (None, arguments.positional_model):
            raise CommandError(
                f"two models were given, {arguments.positional_model} and --model {arguments.model}; give only one"
            )
        arguments.model = arguments.positional_model
    names = arguments.served_model_name or []
    if arguments.model is None and len(names) > 1:
        raise CommandError(
            f"no model was given, because --served-model-name takes all the words after it ({' '.join(names)}); "
            "put the model first, or use --model"
        )
    adapters = [name for name, _ in arguments.lora_modules]
    if repeated := next((name for name in adapters if adapters.count(name) > 1), None):
        raise CommandError(f"--lora-modules names two adapters {repeated}")
    check_role(arguments)
    resolve_image_flags(arguments)
    arguments.allowed_origins = [origin for listed in arguments.allowed_origins for origin in listed]
    # A single-rank server that a trainer has started may have inherited torchrun's environment variables.
    sizes = arguments.pipeline_parallel, arguments.tensor_parallel, arguments.decode_context_parallel
    several = any((size or 1) > 1 for size in sizes)
    arguments.torchrun = several and "TORCHELASTIC_RUN_ID" in os.environ


def _not_blank(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("the name is empty")
    return text


def _key(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("the key is empty, which would protect nothing")
    return text.strip()


def _memory(text: str) -> int:
    if (memory := size(text)) < 2**20:
        raise argparse.ArgumentTypeError(f"{text!r} is less than 1M, which would leave room for no request")
    return memory


def _logprob_limit(text: str) -> int:
    if not (text.isdecimal() or text == "-1"):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, or -1")
    return int(text)


def _date(text: str) -> datetime.date:
    try:
        return datetime.date.fromisoformat(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a date such as 2030-01-31") from None
