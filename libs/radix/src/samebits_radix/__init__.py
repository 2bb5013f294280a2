"""A prefix tree for KV and recurrent-state snapshots."""
