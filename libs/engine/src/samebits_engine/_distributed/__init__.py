"""Pipeline and tensor parallelism: one model on several processes, behind the interface of a single back end.

Rank 0 is the leader: it alone has a scheduler and a cache, and every rank runs its commands in order. Ranks cannot
resynchronise after a failure, so the first one ends them all. A `Refusal` of new weights or an adapter is no failure.
"""
