"""Sorts (row, expert) pairs by expert into tiles, for the grouped products. To `add_lora`, an adapter is an expert."""

from .simd.gemm import TILE_ROWS
from .simd.memory import IntRows, Longs, row
from .simd.vector import inline

# The plan holds the number of tiles, and then an entry for each: its expert, that expert's first tile and number of
# tiles, its number of pairs, and each pair's row and its rank among that row's experts.
EXPERT, EXPERT_FIRST_TILE, EXPERT_TILES, COUNT, ROWS = range(5)
RANKS = ROWS + TILE_ROWS
ENTRY_WORDS = RANKS + TILE_ROWS


def most_tiles(pairs: int, experts: int) -> int:
    return min(pairs, pairs // TILE_ROWS + experts)


@inline
def plan_entry(plan: Longs, tile: int) -> Longs:
    return plan + 1 + tile * ENTRY_WORDS


@inline
def make_plan(chosen: IntRows, rows: int, top: int, experts: int, plan: Longs, counts: Longs) -> int:
    """`counts` is room for two words for each expert. Returns 1 if an expert's number is out of range, and else 0."""
    filling_tile = counts + experts
    for expert in range(experts):
        counts[expert] = 0
    for r in range(rows):
        for rank in range(top):
            expert = row(chosen, r)[rank]
            if not 0 <= expert < experts:
                return 1
            counts[expert] += 1

    tiles = 0
    for expert in range(experts):
        filling_tile[expert], expert_tiles = tiles, -(-counts[expert] // TILE_ROWS)
        for tile in range(tiles, tiles + expert_tiles):
            entry = plan_entry(plan, tile)
            entry[EXPERT], entry[EXPERT_FIRST_TILE], entry[EXPERT_TILES], entry[COUNT] = (
                expert,
                tiles,
                expert_tiles,
                0,
            )
        tiles += expert_tiles
    plan[0] = tiles

    for r in range(rows):
        for rank in range(top):
            expert = row(chosen, r)[rank]
            entry = plan_entry(plan, filling_tile[expert])
            entry[ROWS + entry[COUNT]], entry[RANKS + entry[COUNT]] = r, rank
            entry[COUNT] += 1
            filling_tile[expert] += entry[COUNT] == TILE_ROWS
    return 0
