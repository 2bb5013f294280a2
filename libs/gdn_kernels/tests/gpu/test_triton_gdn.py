"""The GPU kernels against float64, and bit for bit across cuts. Unwritten state slots hold NaN."""

import itertools

import attrs
import pytest
import torch

from triton_rig import DEVICE, ints, nans, normal, on_gpu, shapes  # isort: skip

from samebits_gdn_kernels import reference
from samebits_gdn_kernels._triton.chunked import TILES, Tile
from samebits_gdn_kernels.triton import (
    OpenChunks,
    StateBatch,
    causal_conv,
    chunk_gated_delta_rule,
    chunked_delta_rule,
    dilated_conv,
    gated_delta_rule,
    gates,
)
from tensors import error, same_bits

SMALL = 1, 2, 16, 24
"""Key heads, value heads, K and V."""
SHAPES = shapes([SMALL], [(16, 32, 128, 128), (2, 6, 48, 80)])
TOLERANCE = {False: 1e-5, True: 6e-3}
forms = pytest.mark.parametrize("chunked", [False, True], ids=["recurrent", "chunked"])
modes = pytest.mark.parametrize("deferred", [False, True], ids=["eager", "deferred"])


def delta_inputs(rows, shape, seed=0):
    """Slow decays and keys that overlap, so that old tokens matter."""
    key_heads, heads, key_size, value_size = shape
    q, k = normal(2, rows, key_heads, key_size, seed=seed) + 0.5
    g, beta = normal(2, rows, heads, seed=seed).sigmoid()
    return q, k, normal(rows, heads, value_size, seed=seed), g * -0.03, beta


def state_batch(lengths, slots, snapshots):
    """`snapshots` maps rows to slots."""
    starts = [0, *itertools.accumulate(lengths)]
    return StateBatch(ints(starts), ints(slots), ints([snapshots.get(r, -1) for r in range(starts[-1])]))


class Pool:
    """Runs either form. A piece is (inputs, start, stop, slot); the n-th piece of a call has index n in OpenChunks."""

    def __init__(self, shape, chunked, initial, slots=8, deferred=False):
        self.states = nans(slots, *shape[1:])
        self.states[:2] = initial
        self.chunks = OpenChunks.empty(3, *shape, device=DEVICE, deferred=deferred) if chunked else None
        for part in attrs.astuple(self.chunks) if chunked else ():
            part.fill_(torch.nan)

    def run(self, *pieces, snapshots=None, **options):
        inputs = [torch.cat([each[part][start:stop] for each, start, stop, _ in pieces]) for part in range(5)]
        _, starts, stops, slots = zip(*pieces, strict=True)
        batch = state_batch((ints(stops) - ints(starts)).tolist(), slots, snapshots or {})
        if self.chunks is None:
            return gated_delta_rule(*inputs, self.states, batch)
        places = ints(range(len(pieces)))
        return chunked_delta_rule(*inputs, self.states, batch, self.chunks, ints(starts), places, **options)


@forms
@pytest.mark.parametrize("shape", SHAPES)
def test_the_delta_rule_has_the_same_bits_however_it_is_cut(shape, chunked):
    inputs, other, initial = delta_inputs(200, shape), delta_inputs(8, shape, seed=1), normal(*shape[1:])
    whole, cut = (Pool(shape, chunked, initial) for _ in range(2))
    expected = whole.run((inputs, 0, 200, 0), snapshots={9: 2, 63: 3, 127: 4, 199: 5})
    outputs, states = reference.gated_delta_rule(*inputs, initial)
    assert error(expected, outputs) < TOLERANCE[chunked]
    assert error(whole.states[[2, 3, 4, 5, 0]], states[[9, 63, 127, 199, 199]]) < TOLERANCE[chunked]
    assert whole.states[6:].isnan().all()

    for n, (start, stop) in enumerate(itertools.pairwise([0, 10, 63, 64, 65, 195, 196, 200])):
        asked = {r - start + 1: slot for slot, r in enumerate([9, 63, 127, 199], 2) if start <= r < stop}
        got = cut.run((other, n, n + 1, 1), (other, 0, 0, 0), (inputs, start, stop, 0), snapshots=asked)
        assert same_bits(got[1:], expected[start:stop])
    assert same_bits(cut.states[[0, 2, 3, 4, 5]], whole.states[[0, 2, 3, 4, 5]])

    resumed = Pool(shape, chunked, whole.states[4])
    assert same_bits(resumed.run((inputs, 128, 134, 1)), expected[128:134])


@pytest.mark.parametrize("shape", SHAPES)
def test_deferred_states_are_those_at_the_last_multiple_of_16_and_the_outputs_are_the_same(shape):
    inputs, initial = [each.bfloat16() for each in delta_inputs(100, shape)], normal(*shape[1:])
    eager, deferred = Pool(shape, True, initial), Pool(shape, True, initial, deferred=True)
    expected = eager.run((inputs, 0, 100, 0), snapshots={15: 2, 47: 3, 63: 4, 95: 5})
    for start, stop in itertools.pairwise([0, 14, 15, 16, 17, 18, 99, 100]):
        asked = {r - start: slot for slot, r in enumerate([16, 47, 78], 2) if start <= r < stop}
        assert same_bits(deferred.run((inputs, start, stop, 0), snapshots=asked), expected[start:stop])
    assert same_bits(deferred.states[[2, 3, 4, 0]], eager.states[2:6])
    assert deferred.states[5:].isnan().all()
    assert deferred.chunks.nbytes < eager.chunks.nbytes / 4

    resumed = Pool(shape, True, deferred.states[3], deferred=True)
    assert same_bits(resumed.run((inputs, 48, 66, 1)), expected[48:66])


@pytest.mark.parametrize(
    ("deferred", "kept", "rejected"), [(False, 14, 3), (False, 15, 64), (False, 16, 64), (True, 15, 16), (True, 16, 16)]
)
def test_a_sequence_can_roll_back_as_far_as_promised(deferred, kept, rejected):
    inputs, wrong = delta_inputs(80, SMALL), delta_inputs(80, SMALL, seed=1)
    straight, rolled_back = (Pool(SMALL, True, 0, deferred=deferred) for _ in range(2))
    expected = straight.run((inputs, 0, 20, 0))
    rolled_back.run((inputs, 0, kept, 0), snapshots={kept - 1: 2})
    rolled_back.run((wrong, kept, kept + rejected, 0))
    assert same_bits(rolled_back.run((inputs, kept, 20, 2)), expected[kept:])


@modes
@pytest.mark.parametrize("shape", shapes([(1, 1, 16, 16)], [(16, 32, 128, 128)]))
def test_steps_of_15_drafts_have_the_bits_of_a_prefill_whichever_are_accepted(shape, deferred):
    inputs, wrong = delta_inputs(70, shape), delta_inputs(70, shape, seed=1)
    straight, pool = (Pool(shape, True, normal(*shape[1:]), slots=16, deferred=deferred) for _ in range(2))
    expected, position, slots = straight.run((inputs, 0, 70, 0)), 0, list(range(16))
    for accepted in [6, 7, 0, 15, 2, 14, 0]:
        end = position + 1 + accepted
        drafted = [torch.cat([right[:end], other[end:]]) for right, other in zip(inputs, wrong, strict=True)]
        got = pool.run((drafted, position, position + 16, slots[0]), snapshots=dict(enumerate(slots[1:])))
        assert same_bits(got[: 1 + accepted], expected[position:end])
        position, slots = end, slots[accepted + 1 :] + slots[: accepted + 1]


@modes
def test_empty_sequences_and_padding_rows_touch_nothing(deferred):
    inputs, pool, out = delta_inputs(40, SMALL), Pool(SMALL, True, 1, deferred=deferred), nans(40, *SMALL[1::2])
    for starts in [0, 0, 0, 0], [0, 0, 3, 3]:
        batch = StateBatch(ints(starts), ints([0, 1, 0]), ints([-1] * starts[-1] + [2] * (40 - starts[-1])))
        chunked_delta_rule(*inputs, pool.states, batch, pool.chunks, ints([7, 0, 15]), ints([0, 1, 0]), out=out)
        assert out.isnan().flatten(1).all(1).tolist() == [r >= starts[-1] for r in range(40)]
        assert (pool.states[0] == 1).all()
        assert pool.states[2:].isnan().all()
        assert all(part[[0, 2]].isnan().all() for part in attrs.astuple(pool.chunks))


@pytest.mark.parametrize("shape", shapes([(2, 2, 24, 40)], [(16, 32, 128, 128)]))
def test_the_tile_changes_no_bit(shape):
    inputs, results = delta_inputs(70, shape), []
    for tile in None, Tile(16, 1, 2), Tile(32, 2, 4):
        pool = Pool(shape, True, normal(*shape[1:]), deferred=True)
        with TILES.forced(tile):
            results.append([pool.run((inputs, 0, 60, 0)), pool.run((inputs, 60, 70, 0)), pool.states[0]])
    assert all(same_bits(*pair) for other in results[1:] for pair in zip(results[0], other, strict=True))


def test_a_snapshot_far_into_a_prefill():
    shape = 1, 1, 16, 16
    inputs, whole, cut = delta_inputs(640, shape), Pool(shape, True, 0), Pool(shape, True, 0)
    whole.run((inputs, 0, 640, 0), snapshots={520: 2})
    cut.run((inputs, 0, 521, 0))
    assert same_bits(whole.states[2], cut.states[0])


@pytest.mark.parametrize(("shape", "rows"), shapes([((1, 2, 32, 16), 512)], [((1, 2, 128, 128), 2048)]))
@pytest.mark.parametrize(("keys", "strength"), [(1, 1), (3, 1), (None, 1), (None, 1.9)])
def test_errors_do_not_grow_along_a_sequence(shape, rows, keys, strength):
    """Head 0 forgets nothing, and head 1 slowly. With few distinct keys, a chunk's updates nearly cancel."""
    q, k, v, g, beta = delta_inputs(rows, shape)
    g[:, 0] = 0
    k = k[torch.arange(rows) % (keys or rows)]
    inputs = [each.bfloat16().float() for each in (q, k, v, g / 10, strength * (1 - beta / 10))]
    pool = Pool(shape, True, 0, deferred=True)
    outputs, states = reference.gated_delta_rule(*inputs, pool.states[0])
    got = pool.run((inputs, 0, rows, 0))
    assert error(got[-64:], outputs[-64:]) < 0.02
    assert error(pool.states[0], states[-1]) < 0.02


def test_a_decay_of_zero_forgets_the_state():
    inputs = delta_inputs(40, SMALL)
    inputs[3][20] = -torch.inf
    pool = Pool(SMALL, True, 1e4)
    outputs, states = reference.gated_delta_rule(*inputs, pool.states[0])
    assert error(pool.run((inputs, 0, 40, 0))[20:], outputs[20:]) < TOLERANCE[True]
    assert error(pool.states[0], states[-1]) < TOLERANCE[True]


@forms
@pytest.mark.parametrize("shape", shapes([(1, 1, 96, 192)], [(30, 30, 96, 192)]))
def test_olmos_heads_with_negative_eigenvalues(shape, chunked):
    """Keys of 96 and values of 192 fill no block, and most values of beta are above 1."""
    (q, k, v, a, b), weights = delta_inputs(40, shape), (normal(shape[1]) - 4, normal(shape[1], seed=1))
    initial, exact_gates = normal(*shape[1:]), reference.gates(a, 3 * b, *weights, allow_neg_eigval=True)
    inputs = q, k, v, *gates(a, 3 * b, *weights, allow_neg_eigval=True)
    whole, cut = (Pool(shape, chunked, initial) for _ in range(2))
    got, (outputs, states) = whole.run((inputs, 0, 40, 0)), reference.gated_delta_rule(q, k, v, *exact_gates, initial)
    assert error(got, outputs) < TOLERANCE[chunked]
    assert error(whole.states[0], states[-1]) < TOLERANCE[chunked]
    raw, options = (
        ((q, k, v, a, 3 * b), {"gate_weights": weights, "allow_neg_eigval": True}) if chunked else (inputs, {})
    )
    assert same_bits(torch.cat([cut.run((raw, *rows, 0), **options) for rows in [(0, 21), (21, 40)]]), got)


def test_gates_inside_the_kernel_have_the_bits_of_their_own_kernel():
    (q, k, v, a, b), weights = delta_inputs(20, SMALL), (normal(2) - 3, normal(2, seed=1))
    expected = Pool(SMALL, True, 1).run(((q, k, v, *gates(a, b, *weights)), 0, 20, 0))
    pool = Pool(SMALL, True, 1)
    for start, stop in (0, 5), (5, 20):
        assert same_bits(pool.run(((q, k, v, a, b), start, stop, 0), gate_weights=weights), expected[start:stop])
    with pytest.raises(ValueError, match=r"dt_bias must have the shape \[2\], not \[3\]"):
        pool.run(((q, k, v, a, b), 0, 1, 0), gate_weights=(normal(2), normal(3)))
    with pytest.raises(ValueError, match="allow_neg_eigval needs gate_weights"):
        pool.run(((q, k, v, a, b), 0, 1, 0), allow_neg_eigval=True)


def test_open_chunks_of_another_shape_are_refused():
    pool = Pool(SMALL, True, 0)
    pool.chunks = OpenChunks.empty(1, 1, 2, 16, 32, device=DEVICE)
    with pytest.raises(ValueError, match="the values of chunks must have the shape"):
        pool.run((delta_inputs(1, SMALL), 0, 1, 0))


@forms
def test_a_state_that_is_wider_than_one_tile(chunked):
    shape = 2, 2, 128, 80
    inputs, pool = delta_inputs(4, shape), Pool(shape, chunked, normal(*shape[1:]))
    outputs, states = reference.gated_delta_rule(*inputs, pool.states[0])
    assert error(pool.run((inputs, 0, 4, 0)), outputs) < TOLERANCE[chunked]
    assert error(pool.states[0], states[-1]) < TOLERANCE[chunked]


@on_gpu
@forms
def test_slots_past_32_bit_offsets(chunked):
    shape, last = (16, 32, 128, 128), 2**31 // (32 * 128 * 128) + 1
    inputs, pool = delta_inputs(70, shape), Pool(shape, chunked, 0, slots=last + 1)
    pool.states[last] = 0
    out = pool.run((inputs, 0, 70, 0), (inputs, 0, 70, last), snapshots={63: 2, 133: last - 1})
    assert same_bits(out[70:], out[:70])
    assert same_bits(pool.states[[last, last - 1]], pool.states[[0, 2]])


@pytest.mark.parametrize("channels", shapes([132], [8192]))
def test_the_convolution_has_the_same_bits_however_it_is_cut(channels):
    x, weight, whole = normal(40, channels), normal(4, channels), nans(5, 3, channels)
    whole[:2] = normal(3, channels)
    cut, (outputs, states) = whole.clone(), reference.causal_conv(x, weight, whole[0])
    expected = causal_conv(x, weight, whole, state_batch([40], [0], {0: 2, 17: 3}))
    assert error(expected, outputs) < 1e-6
    assert whole[[2, 3, 0]].equal(states[[0, 17, 39]].float())
    assert whole[4].isnan().all()
    for start, stop in itertools.pairwise([0, 1, 3, 4, 17, 18, 40]):
        batch = state_batch([1, 0, stop - start], [1, 0, 0], {1: {0: 2, 17: 3}.get(start, -1)})
        assert same_bits(causal_conv(torch.cat([x[:1], x[start:stop]]), weight, cut, batch)[1:], expected[start:stop])
    assert cut[[0, 2, 3]].equal(whole[[0, 2, 3]])


def test_gates_keep_their_precision_at_the_extremes():
    a, b, a_log, dt_bias = normal(200, 3) * 15, normal(200, 3, seed=1) * 15, normal(3), normal(3, seed=1)
    exact = reference.gates(a, b, a_log, dt_bias)
    gates(a, b, a_log, dt_bias, out=(a, b))
    torch.testing.assert_close((a.double(), b.double()), exact, rtol=2e-5, atol=0)


def batched(count, length, shape=SMALL):
    return [each.unflatten(0, (count, length)) for each in delta_inputs(count * length, shape)]


@forms
def test_fla_signature_with_packed_sequences_and_snapshots(chunked):
    inputs, initial = [each.bfloat16() for each in batched(1, 70)], normal(2, 2, 24, 16)
    out, final, snapshots = chunk_gated_delta_rule(
        *inputs,
        initial_state=initial,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        state_v_first=True,
        cu_seqlens=ints([0, 4, 70]).long(),
        snapshot_positions=[68, 2],
        chunked=chunked,
    )
    first, second = (
        reference.gated_delta_rule(*(each[0, rows] for each in inputs), state.mT)
        for rows, state in zip([slice(4), slice(4, 70)], initial, strict=True)
    )
    assert (out.dtype, final.dtype, snapshots.dtype) == (torch.bfloat16, torch.float32, torch.float32)
    assert error(out[0], torch.cat([first[0], second[0]])) < 6e-3
    assert error(final.mT, torch.stack([first[1][-1], second[1][-1]])) < TOLERANCE[chunked]
    assert error(snapshots.mT, torch.stack([second[1][63], first[1][1]])) < TOLERANCE[chunked]


@forms
def test_fla_signature_against_flas_own_reference(chunked):
    naive = pytest.importorskip("fla.ops.gated_delta_rule.naive").naive_recurrent_gated_delta_rule
    q, k, v, g, beta = batched(2, 66, (1, 1, 16, 32))
    arguments = {"q": q, "k": k / 8, "v": v, "g": g, "beta": beta, "scale": 0.3, "output_final_state": True}
    for ours, theirs in zip(chunk_gated_delta_rule(**arguments, chunked=chunked), naive(**arguments), strict=True):
        assert error(ours, theirs.double()) < TOLERANCE[chunked]


def test_fla_signature_with_gates_in_the_kernel():
    (q, k, v, a, b), a_log, dt_bias = batched(2, 3), normal(2), normal(2, seed=1)
    flags = dict.fromkeys(["use_gate_in_kernel", "use_beta_sigmoid_in_kernel", "allow_neg_eigval"], True)
    out, final = chunk_gated_delta_rule(q, k, v, a, b, A_log=a_log, dt_bias=dt_bias, **flags)
    g, beta = reference.gates(a, b, a_log, dt_bias)
    assert final is None
    assert error(out, chunk_gated_delta_rule(q, k, v, g.float(), 2 * beta.float())[0].double()) < 1e-5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cu_seqlens": torch.tensor([0, 6])}, "B must be 1, not 2"),
        ({"snapshot_positions": [0]}, "from 1 to 6"),
        ({"snapshot_positions": [3, 3]}, "distinct"),
        ({"initial_state": torch.zeros(2, 2, 24, 16)}, r"must be \[2, 2, 16, 24\]"),
        ({"allow_neg_eigval": True}, "needs use_beta_sigmoid_in_kernel"),
        ({"use_gate_in_kernel": True}, "needs A_log"),
    ],
)
def test_fla_signature_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        chunk_gated_delta_rule(*batched(2, 3), **options)


@pytest.mark.parametrize("channels", shapes([24], [10240]))
def test_the_dilated_convolution_has_the_same_bits_however_it_is_cut(channels):
    x, weight, initial = normal(14, channels).bfloat16(), normal(3, channels), normal(6, channels)
    whole, cut = nans(2, 5, 6, channels)
    whole[0] = cut[0] = cut[1] = initial
    expected = dilated_conv(x, weight, whole, state_batch([14], [0], {1: 2, 10: 3}), dilation=3)
    outputs, states = reference.dilated_conv(x, weight, initial, 3)
    assert error(expected, outputs) < 1e-6
    assert whole[[2, 3, 0]].double().equal(states[[1, 10, 13]])

    for start, stop in itertools.pairwise([0, 1, 4, 13, 14]):
        asked = {r - start + 1: slot for slot, r in enumerate([1, 10], 2) if start <= r < stop}
        batch = state_batch([1, 0, stop - start, 0], [1, 0, 0, 0], asked)
        padded = attrs.evolve(batch, snapshots=torch.cat([batch.snapshots, ints([4])]))
        got = dilated_conv(torch.cat([x[:1], x[start:stop], x[:1]]), weight, cut, padded, dilation=3)
        assert same_bits(got[1:-1], expected[start:stop])
    assert same_bits(cut[[0, 2, 3]], whole[[0, 2, 3]])
    assert cut[4].isnan().all()
