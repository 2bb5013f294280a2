"""`add_lora` has the bits of two calls of `linear`, for each row with its own adapter."""

import pytest
import torch

import samebits_row_kernels as kernels
from lora_kernels import INPUTS, Rig, check_experts, check_projections, check_swiglu, mixed_slots, pair
from quantized import FORMATS, random_matrix
from samebits_row_kernels import Graph, LoraWeights, Team, Weight, add_lora
from tensors import ints, normal, same_bits

RIG = Rig(kernels)


@pytest.mark.parametrize("rows", [1, 7, 100])
def test_each_row_gets_the_composition_with_its_own_adapter(rows):
    check_projections(RIG, rows)


@pytest.mark.parametrize("width", [24, 136])
@pytest.mark.parametrize("held_as", [torch.bfloat16, torch.int8, "Q4_K"])
def test_swiglu_adds_to_gate_and_up_and_keeps_the_fused_bits_without_an_adapter(held_as, width):
    if held_as in FORMATS:
        matrices, held_as = [random_matrix(FORMATS[held_as], width, INPUTS, seed=seed) for seed in (0, 1)], None
    else:
        matrices = normal(2, width, INPUTS) / 8
    check_swiglu(RIG, Weight.pack_swiglu(*matrices, held_as), *(Weight.pack(each, held_as) for each in matrices), 30)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("rows", [1, 60])
def test_experts_have_a_matrix_for_each_adapter_and_expert(rows, gated):
    check_experts(RIG, rows, gated=gated)


@pytest.mark.parametrize("threads", [1, 3, 7])
def test_a_graph_serves_other_slots_and_adapters_that_are_put_later(threads):
    widths, x, slots, out = [200, 30], normal(20, INPUTS), ints([-1] * 20), torch.zeros(20, 230)
    weights = LoraWeights(2, widths, INPUTS, 64)
    large, small = [pair(64, 200, 0), pair(33, 30, 1)], [pair(2, 200, 2), None]
    with Team(threads) as team:
        add_lora(x, weights, slots, out, on=(graph := Graph(team)))
        for adapters, rows in [([large, small], mixed_slots(20, 2)), ([small, [None] * 2], [0] * 19 + [1])]:
            for slot, pairs in enumerate(adapters):
                weights.put(slot, weights.pack(pairs))
            slots.copy_(ints(rows))
            expected = RIG.expected(x, adapters, rows, widths, out)
            graph.replay()
            assert same_bits(out, expected)


def test_what_does_not_fit_is_refused():
    weights, x, out = LoraWeights(2, [16], INPUTS, 8), normal(1, INPUTS), normal(1, 16)
    for pairs in ([pair(9, 16, 0)], [pair(8, 17, 0)], [pair(8, 16, 0, 2)]):
        with pytest.raises(ValueError, match="do not fit a projection"):
            weights.pack(pairs)
    with pytest.raises(ValueError, match="slot 2 is not one of 2"):
        weights.put(2, None)
    with pytest.raises(ValueError, match="packed for another layer"):
        LoraWeights(2, [32], INPUTS, 8).put(0, weights.pack([pair(8, 16, 0)]))
    with pytest.raises(ValueError, match="`chosen` is needed"):
        add_lora(x, weights, ints([0]), out, chosen=ints([[0]]))
    with pytest.raises(ValueError, match="two projections"):
        add_lora(x, weights, ints([0]), out, swiglu=normal(1, 32))
    for slot in (-2, 2):
        with pytest.raises(IndexError):
            add_lora(x, weights, ints([slot]), out)
