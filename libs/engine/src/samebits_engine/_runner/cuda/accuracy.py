"""The first half of the self-test: the dense and sampling kernels against float64, at the model's shapes.

Each combination of types is compiled separately, and a compiler's fault may strike only one. So attention, the
convolution and the delta rule get the types that the layers give them, and each of the model's quantisation formats
is tried.
"""

from collections.abc import Iterator, Mapping

import torch

import samebits_row_kernels.triton as triton_row
from samebits_gdn_kernels import reference as gdn
from samebits_row_kernels import PAGE_TOKENS, QuantFormat, QuantizedMatrix, Sampler
from samebits_row_kernels import reference as row

from ..._layers.gated_delta_net import GdnConfig
from ..._layers.kernels import Kernels
from ..._layers.ngram_embedding import NgramConfig
from ..._layers.sparse_attention import SparseAttentionConfig
from ..._models.config import ModelConfig
from ..self_test import SelfTestError

_ROWS = 70  # More than a tile of rows, a block of keys and a chunk.
_SNAPSHOT_ROW = 63  # The end of a chunk.
_OUTPUTS = 96
_TOP = 2
_DECODE_ROWS = 8
_BFLOAT16_ALIGNMENT = 8  # Values in 16 bytes. Keys that start elsewhere stay in FP32.
_TOLERANCE = 0.01

_Comparisons = Iterator[tuple[str, torch.Tensor, torch.Tensor]]


def check_accuracy(
    kernels: Kernels, config: ModelConfig, formats: Mapping[QuantFormat, bool], where: torch.device
) -> None:
    """`formats` says of each whether experts have it."""
    trial = _Trial(kernels, where)
    comparisons = [*trial.rows(config), *trial.attention(config), *trial.sampling(config.vocab_size)]
    if gdn_config := config.find(GdnConfig):
        comparisons += trial.gated_delta_net(gdn_config)
    if config.streams:
        comparisons += trial.streams(config.streams.count, config)
    for ngrams in list(config.ngrams.values())[:1]:  # All have the same sizes.
        comparisons += trial.ngram_embedding(ngrams, config.hidden_size)
    if sparse := config.find(SparseAttentionConfig):
        comparisons += trial.sparse_attention(sparse, config)
    for form, experts in list(formats.items()):
        comparisons += trial.quantized(form, config.hidden_size, experts=experts)
    for name, got, exact in comparisons:
        if not (error := float((got - exact).norm() / exact.norm())) < _TOLERANCE:
            raise SelfTestError(f"the kernel {name} differs from its float64 reference by {error:.1%}")


class _Trial:
    def __init__(self, kernels: Kernels, where: torch.device) -> None:
        self._kernels, self._where, self._generator = kernels, where, torch.Generator().manual_seed(0)
        self._starts, self._zero = self._ints(0, _ROWS), self._ints(0)

    def _normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator).bfloat16().float().to(self._where)

    def _ints(self, *values: int) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._where)

    def rows(self, config: ModelConfig) -> _Comparisons:
        kernels, x, scale = self._kernels, self._normal(_ROWS, config.hidden_size), self._normal(config.hidden_size)
        gate, up = self._normal(2, _OUTPUTS, config.hidden_size)
        kernels.fill_swiglu(gated := kernels.empty_swiglu(len(gate), gate.shape[1], torch.bfloat16), gate, up)
        yield "linear", kernels.linear(x, gated), row.swiglu(x, gate, up)
        yield (
            "rms_norm",
            kernels.rms_norm(x, scale, config.norm.eps, gate=x),
            row.rms_norm(x, scale, config.norm.eps, x),
        )

    def quantized(self, form: QuantFormat, inputs: int, *, experts: bool) -> _Comparisons:
        """On a decode's few rows. The other half of the self-test compares those with larger steps."""
        kernels, matrix, x = self._kernels, self._random_matrix(form, inputs), self._normal(_DECODE_ROWS, inputs)
        values, weight = matrix.dequantize().to(self._where), kernels.empty_weight(_OUTPUTS, inputs, form)
        kernels.fill_weight(weight, 0, matrix)
        exact, tokens = row.linear(x, values), self._ints(*range(_DECODE_ROWS))
        yield f"linear, for {form},", kernels.linear(x, weight), exact
        yield f"embed, for {form},", kernels.embed(tokens, weight, out=torch.empty_like(x)), values[:_DECODE_ROWS]
        if experts:
            weights, out = kernels.empty_experts(2, _OUTPUTS, inputs, form, gated=False), x.new_empty(exact.shape)
            kernels.fill_expert(weights, 1, matrix)
            kernels.expert_linear(x, weights, torch.ones_like(tokens)[:, None], out=out[:, None])
            yield f"expert_linear, for {form},", out, exact

    def _random_matrix(self, form: QuantFormat, inputs: int) -> QuantizedMatrix:
        def below(limit: int, group: int) -> torch.Tensor:
            return torch.randint(limit, (_OUTPUTS, -(-inputs // (group or inputs))), generator=self._generator)

        codes = below(1 << form.bits, 1).byte()
        if form.fp8:
            codes[codes & 0x7F == 0x7F] = 0  # NaN
        factors = tuple((1 + below(3, group)).float().to(dtype) for dtype, group in form.factors)
        order = torch.randperm(inputs, generator=self._generator).int() if form.reordered else None
        return QuantizedMatrix(form, codes, factors, order)

    def sampling(self, vocabulary: int) -> _Comparisons:
        """With a top-k of 1, the sampled token is the likeliest too."""
        logits = self._normal(1, vocabulary)
        task = self._ints(*triton_row.pack_sampler(Sampler(temperature=1, top_k=1)), 0, -1, 1 + _TOP, 0)
        results = logits.new_zeros((1 + _TOP, 2, 1), dtype=torch.float64)
        triton_row.sample_and_score(logits, task[None], results)
        likeliest = logits[0].double().log_softmax(0).topk(_TOP).values
        yield "sample_and_score", results[:, 1, 0], torch.cat([likeliest[:1], likeliest])

    def attention(self, config: ModelConfig) -> _Comparisons:
        kernels, size, kv_heads = self._kernels, config.attention.head_dim, config.attention.num_kv_heads
        (q, gate), (k, v) = (
            self._normal(2, _ROWS, config.attention.num_heads, size),
            self._normal(2, _ROWS, kv_heads, size),
        )
        positions = self._ints(*range(_ROWS))
        frequencies = config.rope.frequencies().to(self._where)
        kernels.rotate(turned := q.clone(), kernels.rotary_angles(positions, frequencies))
        yield "rotate", turned, row.rotate(q, positions, frequencies)

        pages = self._ints(*range(_ROWS // PAGE_TOKENS, -1, -1))
        cache = q.new_full((2, kv_heads, len(pages), PAGE_TOKENS * size), torch.nan, dtype=torch.bfloat16)
        batch = kernels.paged_batch(self._starts, self._zero, pages[None])
        q, k, v, gate = (each.bfloat16() for each in (q, k, v, gate))
        kernels.store_kv(k, v, cache, batch)
        yield "attend", kernels.attend(q, cache, batch, gate=gate, out=torch.empty_like(q)), row.attend(q, k, v, gate)

    def streams(self, count: int, config: ModelConfig) -> _Comparisons:
        kernels, size, eps = self._kernels, config.hidden_size, config.norm.eps
        (x, gates), scale = self._normal(2, _DECODE_ROWS, count * size), self._normal(count, size)
        normed = kernels.norm_streams(x, scale, eps, out=gates.bfloat16())
        yield "norm_streams", normed, row.norm_streams(x, scale, eps)
        yield "scaled_silu", kernels.scaled_silu(x, 1 / count, out=gates.bfloat16()), row.scaled_silu(x, 1 / count)
        y, cleared = self._normal(2, _DECODE_ROWS, size)
        mixed = kernels.mix_streams(normed, gates.bfloat16(), out=y.bfloat16(), clear=cleared)
        yield "mix_streams", mixed + cleared, row.mix_streams(normed, gates, count)
        kernels.spread(y, added := x.clone(), gates=gates[:, :count])
        yield "spread", added, x + row.spread(y, gates[:, :count])

    def ngram_embedding(self, config: NgramConfig, size: int) -> _Comparisons:
        kernels, dilation = self._kernels, config.hash.length
        (q, k), value = (
            self._normal(2, _DECODE_ROWS, config.channels).bfloat16(),
            self._normal(_DECODE_ROWS, size).bfloat16(),
        )
        yield "gate_value", kernels.gate_value(q, k, value, out=k.clone()), row.gate_value(q, k, value)
        taps, states = self._normal(config.taps, config.channels), self._normal(2, config.reach, config.channels)
        snapshots = self._ints(1, *[-1] * (_DECODE_ROWS - 1))
        batch = kernels.state_batch(self._ints(0, _DECODE_ROWS), self._zero, snapshots, self._zero, self._zero)
        exact, history = gdn.dilated_conv(q, taps, states[0], dilation)
        yield "dilated_conv", kernels.dilated_conv(q, taps, states, batch, dilation=dilation, out=k), exact
        yield "dilated_conv, in its states,", states, torch.stack([history[-1], history[0]])

    def sparse_attention(self, sparse: SparseAttentionConfig, config: ModelConfig) -> _Comparisons:
        """Past the budget. The indexer chooses by small integers, whose sums are exact and often tie."""
        kernels, attention, size, pool = self._kernels, sparse.attention, sparse.head_dim, sparse.pool
        tokens = -(-(sparse.budget + _ROWS) // PAGE_TOKENS) * PAGE_TOKENS
        positions, pages = self._ints(*range(tokens)), self._ints(*range(tokens // PAGE_TOKENS))[None]
        whole = kernels.paged_batch(self._ints(0, tokens), self._zero, pages)
        last = kernels.paged_batch(self._ints(0, _DECODE_ROWS), self._ints(tokens - _DECODE_ROWS), pages)

        k, scale, eps = self._normal(tokens, size).bfloat16(), self._normal(size), config.norm.eps
        pooled, frequencies = k.new_empty((tokens // pool, size)), config.rope.frequencies().to(self._where)
        in_pages, angles = pooled.view(pages.shape[1], -1), kernels.rotary_angles(positions, frequencies)
        states = self._normal(1, 1, 2, size), self._zero, torch.full_like(positions, -1)
        kernels.pool_keys(k, angles, scale, eps, in_pages, whole, *states, pool=pool)
        yield "pool_keys", pooled.clone(), row.pool_keys(k, positions, frequencies, scale, eps, pool)

        q = self._normal(_DECODE_ROWS, sparse.num_heads, size).round().bfloat16()
        pooled.copy_(self._normal(*pooled.shape).round())
        best = row.choose_tokens(q.to("cpu"), pooled.to("cpu"), tokens, pool, sparse.budget)
        chosen = best.to(self._where)
        agrees = (kernels.choose_tokens(q, in_pages, last, pool=pool, budget=sparse.budget) == chosen).all().float()
        yield "choose_tokens", agrees, torch.ones_like(agrees)

        q, gate = self._normal(2, _DECODE_ROWS, attention.num_heads, attention.head_dim).bfloat16()
        k, v = self._normal(2, tokens, attention.num_kv_heads, attention.head_dim).bfloat16()
        cache = k.new_empty((2, attention.num_kv_heads, pages.shape[1], PAGE_TOKENS * attention.head_dim))
        kernels.store_token_kv(k, v, cache, whole)
        got = kernels.attend_chosen(q, cache, last, chosen, gate=gate, out=torch.empty_like(q))
        yield "attend_chosen", got, row.attend_chosen(q, k, v, best, gate)

    def gated_delta_net(self, config: GdnConfig) -> _Comparisons:
        kernels, heads = self._kernels, config.num_value_heads
        snapshots = self._ints(*(1 if index == _SNAPSHOT_ROW else -1 for index in range(_ROWS)))
        batch = kernels.state_batch(self._starts, self._zero, snapshots, self._zero, self._zero)
        x, taps, recent = (self._normal(*rows, sum(config.qkv_sizes)) for rows in ([_ROWS], [4], [2, 3]))
        x = x.to(operand := torch.float32 if config.qkv_sizes[0] % _BFLOAT16_ALIGNMENT else torch.bfloat16)
        exact, _ = gdn.causal_conv(x, taps, recent[0])
        yield "causal_conv", kernels.causal_conv(x, taps, recent, batch, out=torch.empty_like(x)), exact

        (a, b), gate_weights = self._normal(2, _ROWS, heads), (self._normal(heads) - 4, self._normal(heads))
        q, k = self._normal(2, _ROWS, config.num_key_heads, config.key_dim)
        v, states = (
            self._normal(_ROWS, heads, config.value_dim),
            self._normal(2, heads, config.key_dim, config.value_dim),
        )
        doubled = config.allow_neg_eigval
        g, beta = gdn.gates(a, b, *gate_weights, allow_neg_eigval=doubled)
        exact, history = gdn.gated_delta_rule(q, k, v, g, beta, states[0])
        inputs = q.to(operand), k.to(operand), v.to(operand), a.bfloat16(), b.bfloat16()
        open_chunks, out = kernels.open_chunks(1, *config.head_sizes), torch.empty_like(v, dtype=torch.bfloat16)
        kernels.gated_delta_rule(inputs, gate_weights, states, batch, open_chunks, allow_neg_eigval=doubled, out=out)
        yield "gated_delta_rule", out, exact
        yield "gated_delta_rule, in its snapshot,", states[1], history[_SNAPSHOT_ROW]
