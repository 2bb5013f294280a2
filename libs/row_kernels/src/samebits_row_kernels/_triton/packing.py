"""How quantised matrices lie in a GPU's memory: as int32 words, which each thread unpacks on its own in `widen.py`.

A tensor core takes a row's inputs from four threads: thread t holds inputs 2t and 2t + 1 of every 8. So of a *chunk* of
128 inputs each thread has 32 codes, which fill one word for each bit of a code. A code is cut into one or two *planes*
whose widths are powers of two, such as 4 + 2 bits. A matrix is a sequence of sections:

    a plane:   [chunks, rows, 4 threads, its width]
    a factor:  [chunks, rows, groups in a chunk], or for larger groups [groups, rows]
    a table:   [16]

What a tile reads of one such *line* is contiguous. Inputs are padded to whole chunks, and rows to a multiple of 4.
"""

import functools
import math

import attrs
import torch

from .._quantized import QuantFormat, QuantizedMatrix, group_count
from .language import cdiv

CHUNK_INPUTS = 128
_ROW_MULTIPLE = 4  # Then a line is a whole number of words.
_PIECE_CODES = 1 << 24  # Packed at once, which bounds the temporary tensors.
_TABLE_BIAS, _TABLE_WORDS = 128, 4
_WORD_LIMIT = 1 << 31  # Offsets within a matrix are int32.
_SCALE_LIMIT = 2.0**104  # `widen` multiplies a scale by 2**24.

_FP32_PRECISION = 24
_PRECISION = {
    torch.float32: _FP32_PRECISION,
    torch.float16: 11,
    torch.bfloat16: 8,
    torch.float8_e4m3fn: 4,
    torch.float8_e8m0fnu: 0,
    torch.int8: 7,
}
"""The most significant bits that a factor of this type adds to a product."""


@attrs.frozen
class Section:
    start: int
    """In words from the start of the matrix."""
    bits: int
    dtype: str = ""
    group: int = 0
    """Of a factor: a divisor or a multiple of a chunk. The values of any other group are stored repeatedly."""


@attrs.frozen(kw_only=True, cache_hash=True)
class Layout:
    """All that a kernel knows of a packed matrix. It is passed as one `tl.constexpr`."""

    rows: int
    chunks: int
    words: int
    low: Section
    high: Section | None
    field: int
    """The bits that a code takes in a register, once its planes are merged."""
    table: Section | None
    """A byte for each code, with `zero_point` added."""
    fp8: bool
    unit: float
    zero_point: int
    zero_points: Section | None
    scale: Section
    sub_scale: Section | None
    min: Section | None
    sub_min: Section | None
    exact_offset: bool
    """zero point * scale needs no rounding in FP32."""
    exact_product: bool
    """Nor does code * scale."""

    @property
    def bits(self) -> int:
        """What a tile loads for each weight, rounded up. It reads at least two words of a factor for a chunk."""
        planes = self.low.bits + (self.high.bits if self.high else 0)
        return planes + math.ceil(sum(max(each.bits / each.group, 64 / CHUNK_INPUTS) for each in self.factors))

    @property
    def factors(self) -> list[Section]:
        """In the order of the format's."""
        return [each for each in (self.scale, self.sub_scale, self.min, self.sub_min, self.zero_points) if each]


@functools.cache
def _layout(form: QuantFormat, rows: int, inputs: int) -> Layout:
    rows, chunks, end = cdiv(rows, _ROW_MULTIPLE) * _ROW_MULTIPLE, cdiv(inputs, CHUNK_INPUTS), 0

    def plane(bits: int) -> Section:
        nonlocal end
        start, end = end, end + chunks * rows * 4 * bits
        return Section(start, bits)

    def factor(dtype: torch.dtype, group: int) -> Section:
        nonlocal end
        if group_count(inputs, group) == 1:
            group = chunks * CHUNK_INPUTS
        elif group % CHUNK_INPUTS:
            group = math.gcd(group, CHUNK_INPUTS)
        start, end = end, end + cdiv(cdiv(chunks * CHUNK_INPUTS, group) * dtype.itemsize * rows, 16) * 4
        return Section(start, 8 * dtype.itemsize, str(dtype).removeprefix("torch."), group)

    low = plane(1 << form.bits.bit_length() - 1)
    high = plane(form.bits - low.bits) if form.bits > low.bits else None
    scales, mins = ([factor(*each) for each in factors] for factors in (form.scales, form.mins))
    zero_points = factor(*form.factors[-1]) if form.zero_point is None else None
    table = Section(end, 8) if form.table else None
    zero_point = _TABLE_BIAS if table else form.zero_point or 0
    spare_bits = _FP32_PRECISION - sum(_PRECISION[dtype] for dtype, _ in form.scales)
    return Layout(
        rows=rows,
        chunks=chunks,
        words=end + (_TABLE_WORDS if table else 0),
        low=low,
        high=high,
        field=4 if table else low.bits * (2 if high else 1),
        table=table,
        fp8=form.fp8,
        unit=form.unit,
        zero_point=zero_point,
        zero_points=zero_points,
        scale=scales[0],
        sub_scale=scales[1] if len(scales) > 1 else None,
        min=mins[0] if mins else None,
        sub_min=mins[1] if len(mins) > 1 else None,
        exact_offset=spare_bits >= 8 if zero_points else zero_point.bit_count() <= 1 or spare_bits >= form.bits,
        exact_product=spare_bits >= form.bits,
    )


@attrs.frozen(eq=False)
class PackedMatrices:
    """Quantised matrices of one format and shape: one for a `Weight`, or one for each expert."""

    format: QuantFormat
    shape: tuple[int, int]
    layout: Layout
    words: torch.Tensor
    """int32 [matrices, layout.words]"""
    orders: torch.Tensor | None
    """In a reordered format, int32 [matrices, inputs]."""
    _given_orders: dict[int, torch.Tensor] = attrs.field(factory=dict, init=False)

    @classmethod
    def empty(
        cls, form: QuantFormat, count: int, rows: int, inputs: int, device: torch.device | str
    ) -> "PackedMatrices":
        layout = _layout(form, rows, inputs)
        if layout.words >= _WORD_LIMIT:
            raise ValueError(f"a quantised matrix must be smaller than 8 GiB on a GPU, and {rows} x {inputs} is not")
        words = torch.zeros(count, layout.words, dtype=torch.int32, device=device)
        if form.table:
            values = torch.tensor([value + _TABLE_BIAS for value in form.table], dtype=torch.uint8)
            words[:, -_TABLE_WORDS:].view(torch.uint8)[:, : len(values)] = values.to(device)
        orders = torch.arange(inputs, dtype=torch.int32, device=device).repeat(count, 1) if form.reordered else None
        return cls(form, (rows, inputs), layout, words, orders)

    def fill(self, number: int, *matrices: torch.Tensor | QuantizedMatrix) -> None:
        """Write the whole of one matrix, with the rows of `matrices` in turn."""
        leading = self._checked(matrices[0], None)
        for first, matrix in enumerate([leading, *(self._checked(each, leading.order) for each in matrices[1:])]):
            self._write(number, first, len(matrices), matrix)

    def fill_rows(self, first: int, rows: torch.Tensor | QuantizedMatrix) -> None:
        """Write some rows of the first matrix."""
        rows = self._checked(rows, self._given_orders.get(0))
        self._write(0, first, 1, rows)
        if rows.order is not None:
            self._given_orders[0] = rows.order

    def forget_order(self) -> None:
        self._given_orders.clear()

    def _checked(self, matrix: torch.Tensor | QuantizedMatrix, order: torch.Tensor | None) -> QuantizedMatrix:
        if not isinstance(matrix, QuantizedMatrix) or matrix.format != self.format:
            raise ValueError(f"a weight in {self.format} cannot take rows in {dtype_of(matrix)}")
        if order is not None and matrix.order is not None and not matrix.order.equal(order):
            raise ValueError("all rows of a weight, or of an expert, must have their columns in the same order")
        codes = [matrix.codes.view(torch.float8_e4m3fn)] if self.format.fp8 else []
        if any(map(_has_fp8_nan, [*codes, *matrix.factors])):
            raise ValueError("a quantised matrix holds NaN in FP8")
        if _largest_scale(matrix) >= _SCALE_LIMIT:
            raise ValueError("a quantised matrix's scales must be below 2**104 on a GPU")
        return matrix

    def _write(self, number: int, first: int, step: int, matrix: QuantizedMatrix) -> None:
        """The codes are packed on the GPU, a piece at a time."""
        layout, words, inputs = self.layout, self.words[number], self.shape[1]

        def place(section: Section, rows: slice, packed: torch.Tensor) -> None:
            _, lines, per_row = packed.shape
            target = words.view(torch.uint8).narrow(0, 4 * section.start, lines * layout.rows * per_row)
            target.view(lines, layout.rows, per_row)[:, rows] = packed.transpose(0, 1)

        if self.orders is not None and matrix.order is not None:
            self.orders[number] = matrix.order
        factors = [*zip(layout.factors, self.format.factors, matrix.factors, strict=True)]
        piece_rows = cdiv(_PIECE_CODES, inputs)
        for top in range(0, len(matrix), piece_rows):
            piece = slice(top, min(top + piece_rows, len(matrix)))
            rows = slice(first + piece.start * step, first + piece.stop * step, step)
            codes = _in_pieces(matrix.codes[piece].to(words.device), CHUNK_INPUTS)
            for plane in filter(None, (layout.low, layout.high)):
                own = codes if plane is layout.low else codes >> layout.low.bits
                place(plane, rows, _pack_plane(own, plane.bits, layout))
            for section, (_, group), values in factors:
                place(section, rows, _pack_factor(values[piece].to(words.device), group, section, inputs))


def dtype_of(matrix: torch.Tensor | QuantizedMatrix) -> torch.dtype | QuantFormat:
    """That of a weight which can take the matrix."""
    return matrix.format if isinstance(matrix, QuantizedMatrix) else torch.bfloat16


def _has_fp8_nan(values: torch.Tensor) -> bool:
    """The kernels would read it as a number."""
    sign = {torch.float8_e4m3fn: 0x80, torch.float8_e8m0fnu: 0}.get(values.dtype)
    return sign is not None and values.numel() > 0 and float((values.view(torch.uint8) | sign).max()) == 0xFF


def _largest_scale(matrix: QuantizedMatrix) -> float:
    """A bound on the product of a group's scales."""
    scales = matrix.factors[: len(matrix.format.scales)]
    return matrix.format.unit * math.prod(float(each.float().abs().max()) for each in scales if each.numel())


def _in_pieces(matrix: torch.Tensor, size: int) -> torch.Tensor:
    """[rows, pieces, size], padded with zeros."""
    return torch.nn.functional.pad(matrix, (0, -matrix.shape[1] % size)).reshape(len(matrix), -1, size)


def _pack_plane(codes: torch.Tensor, bits: int, layout: Layout) -> torch.Tensor:
    """The lowest bits of codes of [rows, chunks, 128], as bytes of [rows, chunks, 16 * bits]."""
    columns, shifts = _places(bits, layout.field, layout.table is not None, codes.device)
    parts = (codes[..., columns] & (1 << bits) - 1) << shifts
    return parts.sum(-1, dtype=torch.uint8)


@functools.cache
def _places(bits: int, field: int, table: bool, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """For each byte of a row's chunk of a plane, the columns whose bits it holds; and the shift of each."""
    per_word, columns = 32 // field, [0] * CHUNK_INPUTS
    run = 4 if table else per_word  # A table's values come out four to a word.
    for column in range(CHUNK_INPUTS):
        thread, own = column // 2 % 4, column // 8 * 2 + column % 2
        merged, index = divmod(own, per_word)
        place = index // run * run + index % run // 2 + index % 2 * run // 2  # Neighbours are half a word apart.
        word, part = divmod(merged, field // bits)
        columns[32 * thread + (32 * word + field * place) // bits + part] = column
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=device)
    return torch.tensor(columns, device=device).view(-1, len(shifts)), shifts


def _pack_factor(values: torch.Tensor, group: int, section: Section, inputs: int) -> torch.Tensor:
    """[rows, groups] as bytes of [rows, lines, a line's bytes for one row]."""
    as_bytes = values.new_empty(values.shape).copy_(values)[..., None].view(torch.uint8)
    if group > section.group:
        as_bytes = as_bytes.repeat_interleave(group // section.group, 1)[:, : cdiv(inputs, section.group)]
    return _in_pieces(as_bytes.flatten(1), cdiv(CHUNK_INPUTS, section.group) * values.itemsize)
