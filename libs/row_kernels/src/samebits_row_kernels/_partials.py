"""What the CPU's and Triton's kernels for attention in parts share: the tables that they read.

`attend` cuts a sequence's keys into splits, and merges their partial results in ascending order. `attend_splits` and
`merge_partials` are its two halves, with the same bits, for keys that are not all in one place.

`partials` is FP32 of [slots, heads, PARTIAL_HEADER + size]. A *slot* holds one row's partials. Each has its maximum
score and the sum of its weights in the header, and then its weighted sum of values.

`work` is int32 with a row for each *item*: some consecutive rows of one sequence, and some consecutive splits.
"""

PARTIAL_HEADER = 16
"""The values before a partial's weighted sum. Two are used, and the rest keep the sum aligned."""

# The columns of `work`.
FIRST_ROW, ROWS, POSITION = 0, 1, 2  # The item's rows of q, and the position of the first of them.
START, STOP = 3, 4  # Its keys' positions. Both are among `split_starts`, but STOP may also be the sequence's end.
FIRST_PAGE = 5  # Where in `pages` its page table begins, with the page of START.
FIRST_SLOT = 6  # Its rows have consecutive slots. That of a row before START is left as it is.
CONTINUES = 7  # If not 0, its partials are merged into those of all earlier splits, which the slots hold.
WORK_COLUMNS = 8
