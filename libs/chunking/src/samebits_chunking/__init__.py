"""Where a prefill may be cut and where snapshots go."""
