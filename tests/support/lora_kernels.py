"""The checks of `add_lora` that the CPU and Triton share. Its bits are defined by `linear`, so they use `==`."""

import attrs
import torch

from tensors import ints, normal, same_bits

INPUTS = 80


@attrs.frozen
class Rig:
    kernels: object
    where: dict = attrs.field(factory=dict)
    """The `device` argument, for the kernels that take one."""

    def placed(self, tensor):
        return tensor.to(self.where.get("device", "cpu"))

    def weights(self, adapters, widths, rank=48, **options):
        weights = self.kernels.LoraWeights(len(adapters), widths, INPUTS, rank, **options, **self.where)
        for slot, pairs in enumerate(adapters):
            weights.put(slot, weights.pack(pairs))
        return weights

    def composed(self, x, pair, out):
        """The definition: two calls of `linear`, with the rank padded to a multiple of 16."""
        if pair is not None:
            linear, (a, b), missing = self.kernels.linear, pair, -len(pair[0]) % 16
            a, b = torch.nn.functional.pad(a, (0, 0, 0, missing)), torch.nn.functional.pad(b, (0, missing))
            a, b = (self.kernels.Weight.pack(matrix, **self.where) for matrix in (a, b))
            linear(linear(x, a), b, out=out, add=True)

    def expected(self, x, adapters, slots, widths, base):
        result = base.clone()
        for slot, pairs in enumerate(adapters):
            if rows := [r for r, each in enumerate(slots) if each == slot]:
                own = base[rows]
                for pair, columns in zip(pairs, own.split(widths, 1), strict=True):
                    self.composed(x[rows], pair, columns)
                result[rows] = own
        return result


def pair(rank, width, seed, *experts):
    return normal(*experts, rank, INPUTS, seed=seed) / 8, normal(*experts, width, rank, seed=seed + 100) / 4


def mixed_slots(rows, count):
    return torch.randint(-1, count, (rows,), generator=torch.Generator().manual_seed(rows)).tolist()


def check_projections(rig, rows, dtype=torch.float32):
    """Odd widths, ranks of one to three strips, a shared A, projections left out, an empty slot and a view as `out`."""
    widths, (shared, b) = [70, 4, 1, 144], pair(20, 70, 0)
    adapters = [
        [(shared, b), None, (shared, normal(1, 20)), pair(3, 144, 1)],
        [None] * 4,
        [None, pair(48, 4, 2), None, pair(16, 144, 3)],
    ]
    adapters[2][3][0][:, :40] *= 2.0**-60  # The CPU rounds these to zero.
    slots, x = [2, *mixed_slots(rows - 1, 3)], rig.placed(normal(rows, INPUTS))
    x[0, :40] *= 2.0**58
    whole = rig.placed(normal(rows, sum(widths) + 5, seed=1).to(dtype))
    whole[:, 73] = -0.0
    expected, out = whole.clone(), whole[:, 2:-3]
    expected[:, 2:-3] = rig.expected(x, adapters, slots, widths, out)
    assert not expected.equal(whole)
    rig.kernels.add_lora(x, rig.weights(adapters, widths), rig.placed(ints(slots)), out)
    assert same_bits(whole.float(), expected.float())


def check_swiglu(rig, fused, gate, up, rows, dtype=torch.float32):
    """`fused` is the SwiGLU weight of the weights `gate` and `up`."""
    kernels, width = rig.kernels, fused.outputs
    adapters = [[pair(5, width, 0), pair(17, width, 1)], [None, pair(8, width, 2)], [pair(8, width, 3), None]]
    slots, x = [-1, 0, 1, 2, *mixed_slots(rows - 4, 3)], rig.placed(normal(rows, INPUTS))
    base = torch.cat([kernels.linear(x, gate), kernels.linear(x, up)], 1)
    expected, factor = rig.expected(x, adapters, slots, [width] * 2, base).split(width, 1)
    kernels.silu_and_mul(expected, factor)
    weights, out = rig.weights(adapters, [width] * 2), x.new_full((rows, width), torch.nan, dtype=dtype)
    kernels.add_lora(x, weights, rig.placed(ints(slots)), out, swiglu=kernels.linear(x, fused.unfused()))
    assert same_bits(out.float(), expected.to(dtype).float())
    without = kernels.linear(x, fused, out=torch.empty_like(out))
    assert [ours.equal(theirs) for ours, theirs in zip(out, without, strict=True)] == [slot < 0 for slot in slots]


def check_experts(rig, rows, *, gated):
    """Gated experts have one input for a row, and the others one for each of a row's experts."""
    kernels, experts, top, width = rig.kernels, 3, 2, 40
    widths = [width] * (1 + gated)
    adapters = [[pair(rank, width, rank + part, experts) for part in range(len(widths))] for rank in (4, 18)]
    slots, chosen = [1, *mixed_slots(rows - 1, 2)], normal(rows, experts).argsort()[:, :top].int()
    x = rig.placed(normal(rows, INPUTS) if gated else normal(rows, top, INPUTS))
    matrices = normal(len(widths), experts, width, INPUTS, seed=7) / 8
    stack = kernels.ExpertWeights.empty(experts, width, INPUTS, gated=gated, **rig.where)
    expected = x.new_empty(rows, top, width)
    for expert in range(experts):
        stack.fill(expert, *matrices[:, expert])
        r, rank = (chosen == expert).nonzero().T.tolist()
        if r:
            own = x[r] if gated else x[r, rank]
            base = kernels.linear(own, kernels.Weight.pack(matrices[:, expert].flatten(0, 1), **rig.where))
            its = [[(a[expert], b[expert]) for a, b in pairs] for pairs in adapters]
            result = rig.expected(own, its, [slots[each] for each in r], widths, base)
            if gated:
                kernels.silu_and_mul(*result.split(width, 1))
            expected[r, rank] = result[:, :width]

    chosen = rig.placed(chosen)
    out = kernels.expert_linear(x, stack, chosen)
    assert not out.equal(expected)
    unfused = kernels.expert_linear(x, stack.unfused(), chosen) if gated else None
    weights = rig.weights(adapters, widths, experts=experts)
    kernels.add_lora(x, weights, rig.placed(ints(slots)), out, chosen=chosen, swiglu=unfused)
    assert same_bits(out, expected)
