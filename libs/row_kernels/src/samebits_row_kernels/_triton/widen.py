"""Turns the words of `packing.py` into bfloat16 in registers, with the value of `QuantizedMatrix.dequantize`, rounded.

Two codes at a time are masked out of a word and read as subnormal float16s, each code / 2**24. Those widen to FP32 at
full speed, unlike integers, and the scale makes up for the 2**24 (so it must be below 2**104). A multiplication and a
subtraction are fused only where that rounds alike.

Whole tiles are written out here, but every shift and selection that depends on `_steps` is a constant for each
register, and the compiler computes a group's scale once. Keep to int32 loads, and away from `tl.join`: otherwise Triton
gives a thread more than two neighbouring inputs, which changes the order of the tensor core's sum.
"""

import triton
import triton.language as tl

from . import packing
from .language import INTERPRETED, Block, inline

_CHUNK = tl.constexpr(packing.CHUNK_INPUTS)
_CODE_UNIT, _E4M3_UNIT = tl.constexpr(2.0**-24), tl.constexpr(2.0**-8)


@inline
def widen(
    words: Block, rows: Block, chunk: Block, LAYOUT: tl.constexpr, CHUNKS: tl.constexpr, FUSED: tl.constexpr
) -> Block:
    """FP32 [rows, CHUNKS * 128] from `chunk` on. With FUSED a zero may get the other sign, which no sum shows."""
    codes = _codes(words, rows, chunk, LAYOUT, CHUNKS)
    scale = _factor(words, rows, chunk, LAYOUT, "scale", CHUNKS)
    scale *= LAYOUT.unit / (_E4M3_UNIT if LAYOUT.fp8 else _CODE_UNIT)
    if LAYOUT.sub_scale is not None:
        scale *= _factor(words, rows, chunk, LAYOUT, "sub_scale", CHUNKS)
    if LAYOUT.min is not None:
        minus_min = _factor(words, rows, chunk, LAYOUT, "min", CHUNKS) * -1.0
        if LAYOUT.sub_min is not None:
            minus_min *= _factor(words, rows, chunk, LAYOUT, "sub_min", CHUNKS)

    if LAYOUT.zero_points is not None or LAYOUT.zero_point != 0:
        if LAYOUT.zero_points is None:
            zero = LAYOUT.zero_point * _CODE_UNIT
        else:
            zero = _factor(words, rows, chunk, LAYOUT, "zero_points", CHUNKS) * _CODE_UNIT
        weights = _fma(codes, scale, zero * -1.0 * scale) if FUSED and LAYOUT.exact_offset else (codes - zero) * scale
        if LAYOUT.min is not None:
            weights += minus_min
    elif LAYOUT.min is None:
        weights = codes * scale
    else:
        weights = _fma(codes, scale, minus_min) if FUSED and LAYOUT.exact_product else codes * scale + minus_min
    return weights


@inline
def _codes(words: Block, rows: Block, chunk: Block, LAYOUT: tl.constexpr, CHUNKS: tl.constexpr) -> Block:
    """FP32 [rows, CHUNKS * 128], in units of `_CODE_UNIT` or `_E4M3_UNIT`."""
    fields = _plane(words, rows, chunk, LAYOUT, "low", CHUNKS)
    if LAYOUT.high is not None:
        fields |= _plane(words, rows, chunk, LAYOUT, "high", CHUNKS) << LAYOUT.low.bits
    if LAYOUT.table is not None:
        fields = _look_up(fields, words + LAYOUT.table.start, LAYOUT.low.bits)
    BITS: tl.constexpr = fields.shape[1]  # A thread's 32 codes take a word for each bit.
    if BITS == 8:
        pairs = _permute(fields[:, :, None], 0, _steps(0x4240, 0x0101, 2, words + 2))
    else:
        pairs = fields[:, :, None] >> _steps(0, BITS, 16 // BITS, words + 2) & _mask(BITS, 16)
    if LAYOUT.fp8:
        pairs = _e4m3_as_float16(pairs)
    values = _halves(tl.reshape(pairs, (fields.shape[0], 16)), words + 3)
    by_thread = tl.reshape(values, (CHUNKS, rows.shape[0], 4, 16, 2))
    return tl.reshape(tl.permute(by_thread, (1, 0, 3, 2, 4)), (rows.shape[0], CHUNKS * _CHUNK))


@inline
def _plane(
    words: Block, rows: Block, chunk: Block, LAYOUT: tl.constexpr, NAME: tl.constexpr, CHUNKS: tl.constexpr
) -> Block:
    """[CHUNKS * rows * 4 threads, LAYOUT.field] words, with the plane's bits at the bottom of each field."""
    PLANE: tl.constexpr = getattr(LAYOUT, NAME)
    BITS: tl.constexpr = PLANE.bits
    FIELD: tl.constexpr = LAYOUT.field
    THREADS: tl.constexpr = CHUNKS * rows.shape[0] * 4
    lines = tl.arange(0, CHUNKS)[:, None, None] * LAYOUT.rows + rows[None, :, None]
    offsets = lines * (4 * BITS) + tl.arange(0, 4 * BITS)[None, None, :]
    loaded = tl.reshape(tl.load(words + PLANE.start + chunk * (LAYOUT.rows * 4 * BITS) + offsets), (THREADS, BITS))
    if BITS < FIELD:
        parts = loaded[:, :, None] >> _steps(0, BITS, FIELD // BITS, words + PLANE.start) & _mask(BITS, FIELD)
        loaded = tl.reshape(parts, (THREADS, FIELD))
    return loaded


@inline
def _look_up(fields: Block, table: Block, BITS: tl.constexpr) -> Block:
    """From words of eight codes to twice as many words of four values. The table stays in registers."""
    half, table = _steps(0, 16, 2, table), table + tl.full((1, 1, 1), 0, tl.int32)
    within_eight = (fields & 0x77777777)[:, :, None] >> half
    values = _permute(tl.load(table), tl.load(table + 1), within_eight)
    if BITS == 4:
        which = (fields >> 1 & 0x44444444 | 0x32103210)[:, :, None] >> half
        values = _permute(values, _permute(tl.load(table + 2), tl.load(table + 3), within_eight), which)
    return tl.reshape(values, (fields.shape[0], 8))


@inline
def _factor(
    words: Block, rows: Block, chunk: Block, LAYOUT: tl.constexpr, NAME: tl.constexpr, CHUNKS: tl.constexpr
) -> Block:
    """FP32 [rows, CHUNKS * 128]: each input's value of a factor."""
    FACTOR: tl.constexpr = getattr(LAYOUT, NAME)
    PER_LINE: tl.constexpr = (_CHUNK + FACTOR.group - 1) // FACTOR.group
    ROW_BITS: tl.constexpr = PER_LINE * FACTOR.bits
    WORDS: tl.constexpr = (ROW_BITS + 31) // 32
    DEPTH: tl.constexpr = CHUNKS * _CHUNK
    LINES: tl.constexpr = 1 if FACTOR.group // DEPTH * DEPTH == FACTOR.group else CHUNKS
    lines = (chunk + tl.arange(0, LINES)) // (PER_LINE * FACTOR.group // _CHUNK)
    own = rows * WORDS if ROW_BITS >= 32 else rows // (32 // ROW_BITS)
    offsets = (
        lines[:, None, None] * (LAYOUT.rows * ROW_BITS // 32) + own[None, :, None] + tl.arange(0, WORDS)[None, None, :]
    )
    section = words + FACTOR.start
    THREADS: tl.constexpr = max(128, 2 * rows.shape[0])
    loaded = _shared_load(section, offsets, THREADS, False)
    if ROW_BITS < 32:
        loaded >>= _shared_load(section, (rows * ROW_BITS & 31)[None, :, None], THREADS, True)
    loaded = tl.reshape(tl.permute(loaded, (1, 0, 2)), (rows.shape[0], LINES * WORDS, 1))
    if PER_LINE > WORDS:
        loaded >>= _steps(0, FACTOR.bits, PER_LINE // WORDS, section)
    COUNT: tl.constexpr = LINES * PER_LINE
    values = tl.reshape(_decode(loaded, FACTOR), (rows.shape[0], COUNT, 1))
    return tl.reshape(tl.broadcast_to(values, (rows.shape[0], COUNT, DEPTH // COUNT)), (rows.shape[0], DEPTH))


@inline
def _shared_load(address: Block, offsets: Block, THREADS: tl.constexpr, AS_LOADED: tl.constexpr) -> Block:
    """The words at `offsets`, or with AS_LOADED the offsets themselves, through `_as_loaded`.

    Copies are added until each thread has one, since Triton may make every thread do all of a smaller load.
    """
    if offsets.numel < THREADS:
        doubled = tl.expand_dims(offsets, -1) + tl.full((2,), 0, tl.int32)
        loaded, _ = tl.split(_shared_load(address, doubled, THREADS, AS_LOADED))
    elif AS_LOADED:
        loaded = _as_loaded(offsets, address)
    else:
        loaded = tl.load(address + offsets)
    return loaded


@triton.constexpr_function  # type: ignore[untyped-decorator]
def _mask(bits: int, field: int) -> int:
    """The lowest bits of each field of a word."""
    return 0xFFFFFFFF // ((1 << field) - 1) * ((1 << bits) - 1)


@inline
def _steps(FIRST: tl.constexpr, STEP: tl.constexpr, COUNT: tl.constexpr, address: Block) -> Block:
    """[1, 1, COUNT] constants."""
    return _as_loaded(tl.arange(0, COUNT)[None, None, :] * STEP + FIRST, address)


@inline
def _as_loaded(values: Block, address: Block) -> Block:
    """Non-negative `values`, as the default of a load that never happens, and that ptxas removes.

    Triton computes a tensor core's operand in that operand's layout only if it derives from nothing but loads and
    uniform constants. One `arange` would send every weight through shared memory. Uses that need different layouts
    must differ in their values or their address, or else they are merged.
    """
    return tl.load(address + values, values < 0, values)


@inline
def _decode(bits: Block, FACTOR: tl.constexpr) -> Block:
    """The value of a factor in the lowest bits of a word."""
    if FACTOR.dtype == "float32":
        value = bits.to(tl.float32, bitcast=True)
    elif FACTOR.dtype == "bfloat16":
        value = (bits << 16).to(tl.float32, bitcast=True)
    elif FACTOR.dtype == "float16":
        value = _low_half(bits)
    elif FACTOR.dtype == "float8_e4m3fn":
        value = _low_half(_e4m3_as_float16(bits & 0xFF)) * (1 / _E4M3_UNIT)
    elif FACTOR.dtype == "float8_e8m0fnu":  # 0 is the subnormal 2**-127.
        value = tl.maximum((bits & 0xFF) << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:
        value = bits.to(tl.int8 if FACTOR.dtype == "int8" else tl.uint8).to(tl.float32)
    return value


@inline
def _e4m3_as_float16(pairs: Block) -> Block:
    """For a byte in each half of a word. The sum carries the sign one place up. sm_80 has no instruction for this."""
    return (pairs + (pairs & 0x00800080)) << 7


@inline
def _low_half(words: Block) -> Block:
    return words.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@inline
def _halves(pairs: Block, address: Block) -> Block:
    """The two float16s of each word, in a new last dimension. Without assembly, LLVM would mask each on its own."""
    if INTERPRETED:
        low, high = _low_half(pairs), _low_half(pairs >> 16)
    else:
        low, high = tl.inline_asm_elementwise(
            "{ .reg .b16 low, high; mov.b32 {low, high}, $2; cvt.f32.f16 $0, low; cvt.f32.f16 $1, high; }",
            "=f,=f,r",
            [pairs],
            (tl.float32, tl.float32),
            is_pure=True,
            pack=1,
        )
    return tl.where(_steps(0, 1, 2, address) == 0, low[:, :, None], high[:, :, None])


@inline
def _permute(low: Block, high: Block, selector: Block) -> Block:
    """PTX's `prmt`: each of the selector's four lowest nibbles picks one of the eight bytes of `low` and `high`."""
    low, high = tl.cast(low, tl.int32), tl.cast(high, tl.int32)
    if INTERPRETED:
        both, picked = high.to(tl.int64) << 32 | low.to(tl.int64) & 0xFFFFFFFF, 0
        for byte in tl.static_range(4):
            picked |= (both >> 8 * (selector >> 4 * byte & 7) & 0xFF).to(tl.int32) << 8 * byte
    else:
        picked = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selector], tl.int32, is_pure=True, pack=1
        )
    return picked


@inline
def _fma(a: Block, b: Block, c: Block) -> Block:
    """The interpreter's `tl.fma` rounds the product."""
    return (a.to(tl.float64) * b.to(tl.float64) + c.to(tl.float64)).to(tl.float32) if INTERPRETED else tl.fma(a, b, c)
