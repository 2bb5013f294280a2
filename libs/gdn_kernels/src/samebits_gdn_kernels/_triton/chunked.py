"""The gated delta rule on tensor cores, in chunks of 16 tokens, with the same bits for prefill and decode.

Chunks begin at multiples of 16 tokens. Every token is computed from the state at the start of its chunk and the rows
since, by the two kernels in `wy` and `scan`. A call that begins inside a chunk, as most decodes do, takes the earlier
rows from `OpenChunks` and computes the chunk again.
"""

import attrs
import torch

from samebits_row_kernels.triton_primitives import TileTable, block_size, cdiv, check, max_tiles, output

from .batch import StateBatch
from .delta import check_inputs
from .scan import scan_chunks
from .wy import CHUNK, SPARE_CHUNKS, VECTORS, WARPS, prepare_wy

CHUNK_TOKENS: int = 64
"""How far a sequence can roll back. It is a multiple of the 16 tokens of a chunk, and so a valid grid for snapshots."""

_CHUNK: int = CHUNK.value
_HOPPER = 90


@attrs.frozen
class Tile:
    """The launch of `scan_chunks`. A program holds `columns` columns of one head's state."""

    columns: int
    warps: int
    stages: int


def _default_tile(architecture: int, heads: int, key_size: int, value_size: int) -> Tile:
    """A warp holds 16 columns, the height of a tensor-core product.

    Four warps suit only Hopper's `wgmma`. Elsewhere Triton repeats products in them, or goes through tensor memory.
    """
    columns = min(64 if architecture == _HOPPER else 32, block_size(value_size))
    return Tile(columns, columns // 16, 3)


TILES = TileTable("scan_chunks", _default_tile)
"""The shape class leaves the batch out, so prefill and decode run the very same code."""


@attrs.frozen(eq=False)
class OpenChunks:
    """A ring of the last chunks of each running sequence: their rows, and unless deferred the states before them.

    Nothing here needs clearing or saving. A sequence may start from any state at a multiple of 16 tokens, or roll back
    to a snapshot that it wrote during its last CHUNK_TOKENS tokens (if deferred, its last 16).
    """

    _keys: torch.Tensor
    _values: torch.Tensor
    _gates: torch.Tensor
    _anchors: torch.Tensor
    """The state before each chunk of the ring, or none if deferred."""

    @classmethod
    def empty(
        cls,
        places: int,
        key_heads: int,
        heads: int,
        key_size: int,
        value_size: int,
        *,
        device: torch.device | str = "cuda",
        deferred: bool = False,
    ) -> "OpenChunks":
        """Allocate the buffers for `places` running sequences.

        With `deferred`, a state is updated only when a chunk fills: slots and snapshots hold the state at the last
        multiple of 16 tokens, and the rows since are here. The outputs have the same bits, a decode moves about half
        the bytes, and these buffers hold no states.
        """
        ring = 1 + (_CHUNK if deferred else CHUNK_TOKENS) // _CHUNK
        return cls(
            torch.empty(places, ring, key_heads, _CHUNK, key_size, dtype=torch.bfloat16, device=device),
            torch.empty(places, ring, heads, _CHUNK, value_size, dtype=torch.bfloat16, device=device),
            torch.empty(places, ring, heads, 2, _CHUNK, dtype=torch.float32, device=device),
            torch.empty(
                places, 0 if deferred else ring, heads, key_size, value_size, dtype=torch.float32, device=device
            ),
        )

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self._keys, self._values, self._gates, self._anchors))


def chunked_delta_rule(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    states: torch.Tensor,
    batch: StateBatch,
    chunks: OpenChunks,
    positions: torch.Tensor,
    places: torch.Tensor,
    *,
    scale: float | None = None,
    normalize: bool = True,
    gate_weights: tuple[torch.Tensor, torch.Tensor] | None = None,
    allow_neg_eigval: bool = False,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Like `gated_delta_rule`, but by bfloat16 matrix products, and so with different bits.

    For each sequence, in int32, `positions` counts its tokens before this call and `places` is its index in `chunks`.
    With `gate_weights`, which is (a_log, dt_bias), `g` and `beta` are the a and b of `gates`. That saves its launch.
    `allow_neg_eigval` is then that of `gates` too.
    """
    out = output(out, v, *v.shape)
    inputs = check_inputs(q, k, v, g, beta, states, batch, out, scale)
    heads, group, key_size, value_size, key_block = inputs.sizes
    check("places", places, len(batch), dtypes=(torch.int32,))
    check("positions", positions, len(batch), dtypes=(torch.int32,))
    check("the keys of chunks", chunks._keys, None, None, heads // group, _CHUNK, key_size)
    check("the values of chunks", chunks._values, None, None, heads, _CHUNK, value_size)
    if gate_weights is not None:
        for name, weight in zip(("a_log", "dt_bias"), gate_weights, strict=True):
            check(name, weight, heads)
    elif allow_neg_eigval:
        raise ValueError("allow_neg_eigval needs gate_weights; without them, beta is used as it is given")

    count = max_tiles(len(v), len(batch), _CHUNK, SPARE_CHUNKS.value)
    prepared = (
        chunks._keys.new_empty((len(batch), *chunks._keys.shape[2:])),
        chunks._keys.new_empty((count, heads, 2, _CHUNK, _CHUNK)),
        states.new_empty((count, heads, VECTORS.value, _CHUNK)),
    )
    ring, deferred, tile = chunks._keys.shape[1], not chunks._anchors.shape[1], TILES(heads, key_size, value_size)
    prepare_wy[count if len(batch) else 0, heads](
        *(*inputs.q, inputs.scale, *inputs.k, *inputs.gates, *(gate_weights or (g, g))),
        *(chunks._keys, chunks._gates, *prepared, batch.starts, positions, places, len(batch)),
        *(heads, group, key_size, key_block, ring, normalize, gate_weights is not None, allow_neg_eigval),
        num_warps=WARPS,
    )
    scan_chunks[len(batch) * heads * cdiv(value_size, tile.columns)](
        *(*inputs.q, *inputs.k, *inputs.v, *inputs.out, *inputs.state_args, positions, places),
        *(chunks._keys, chunks._values, chunks._gates, states if deferred else chunks._anchors, *prepared),
        *(*inputs.sizes, ring, deferred, tile.columns, tile.stages),
        num_warps=tile.warps,
    )
    return out
