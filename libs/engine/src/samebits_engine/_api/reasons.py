"""The names under which reports and statistics count the tokens that were reused, and those that were not."""

TIERS = ("device", "host", "storage")
ALWAYS_LISTED = ("new", "alignment", "no_snapshot")
FAULTS = ("corrupt", "vanished", "timeout", "store_down", "declined")
"""Why a prefix that a lower tier had did not come back."""
_CHANGES = ("prefix_changed", "other_weights")
REASONS = (*ALWAYS_LISTED, "evicted", *_CHANGES, *FAULTS, "handoff", "scoring", "cache_disabled")
CAUSES = {"evicted": "eviction", "no_snapshot": "no_snapshot", "handoff": "handoff"} | dict.fromkeys(FAULTS, "restore")
"""The reasons that mean a token was prefilled before, each with its cause in `Stats.prefilled_twice`."""
