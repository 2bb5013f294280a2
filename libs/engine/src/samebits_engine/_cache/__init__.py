"""The prefix cache: who owns each KV page and state snapshot, what the lower tiers hold, and why a prefix missed."""
