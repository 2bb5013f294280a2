"""One model on several processes, behind the seam of a single back end.

Rank 0 leads: it alone has a scheduler and a cache, and every rank does what it says, in the order said. Ranks cannot
get back in step after a fault, so the first one ends them all.
"""
