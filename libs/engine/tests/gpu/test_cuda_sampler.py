"""The GPU's sampler: alone behind an LM head, and in an engine. Under the interpreter, CUDA graphs are stand-ins."""

import collections
import contextlib
import gc
from types import SimpleNamespace

import attrs
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from triton_rig import DEVICE, INTERPRETED, ints, normal  # isort: skip

import cuda_doubles
import samebits_row_kernels.triton as row
from checkpoints import llama_model
from plain_penalties import process_logits
from samebits_engine import EngineOptions, ErrorKind, Sampling, Token
from samebits_engine._backend import PoolSizes, SamplingInput, ScheduledChunk
from samebits_engine._runner.cuda import sampler as cuda_sampler
from samebits_engine._runner.cuda.device import CudaDevice
from samebits_engine._runner.cuda.kernels import TritonKernels
from samebits_engine._runner.cuda.runner import CudaRunner
from samebits_engine._runner.cuda.sampler import CudaSampler
from samebits_engine._runner.sampler import row_sampler
from samebits_row_kernels.triton_primitives import Kernel
from stepping import Stepper, bits, request

HIDDEN, SLOTS = 32, 16
VOCABULARY = 2101 if INTERPRETED else 248320
LAST = VOCABULARY - 1
PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.7, "frequency_penalty": 0.4}
EVERYTHING = Sampling(logit_bias={3: 2.5, LAST: -1}, temperature=0.7, top_k=20, top_p=0.8, **PENALTIES)


class Rig:
    """A sampler behind a random LM head."""

    def __init__(self, vocabulary=VOCABULARY, tile_rows=16, graphs=True):
        where = torch.device(DEVICE)
        self.weight = row.Weight.empty(vocabulary, HIDDEN, device=where)
        self.weight.fill(0, normal(vocabulary, HIDDEN, seed=9) / 4)
        model = SimpleNamespace(
            config=SimpleNamespace(vocab_size=vocabulary, hidden_size=HIDDEN),
            logits=lambda hidden, out, kernels, adapters: kernels.linear(hidden, self.weight, out=out),
        )
        pools = PoolSizes(pages=1, running=SLOTS, snapshots=0, step_tokens=tile_rows)
        self.sampler = CudaSampler(model, CudaDevice(where, TritonKernels(where), graphs=graphs), pools)

    def run(self, chunks, hidden):
        return list(self.sampler.launch(chunks, hidden))

    def logits(self, hidden):
        return row.linear(hidden, self.weight)


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    if INTERPRETED:
        cuda_doubles.use_graphs(monkeypatch)
    else:
        gc.collect()  # An earlier test's graph must not be collected in the middle of a capture.


def given(sampling, prompt=(1, 3, 40, 40), output=(), **fields):
    return SamplingInput(sampling=sampling, prompt=prompt, output=list(output), **{"seed": 5, "choice": 0} | fields)


def decode(slot, sample, **fields):
    """A chunk that verifies the drafts of `sample`."""
    verify = [attrs.evolve(sample, drafts=sample.drafts[:count]) for count in range(len(sample.drafts))]
    tokens = [0, *sample.drafts]
    return ScheduledChunk(slot=slot, start=0, tokens=tokens, pages=[], sample=sample, verify=verify, **fields)


def mask(allowed, vocabulary=VOCABULARY):
    """With a word too many, as a tokenizer that is larger than its model gives."""
    flags = np.zeros(vocabulary + -vocabulary % 32 + 32, bool)
    flags[allowed] = True
    return np.packbits(flags, bitorder="little").view(np.int32)


def check_against_the_cpu(rig, samples):
    """One step, of a sample for each slot."""
    hidden = normal(len(samples), HIDDEN)
    chunks = [attrs.evolve(decode(slot, sample), tokens=[0], verify=()) for slot, sample in samples.items()]
    outputs, logits = rig.run(chunks, hidden), rig.logits(hidden)
    expected = logits.cpu().numpy().copy()
    for values, sample in zip(expected, samples.values(), strict=True):
        process_logits(values, sample)
    np.testing.assert_allclose(rig.sampler._processed[: len(samples)].cpu().numpy(), expected, rtol=1e-6, atol=1e-6)

    tasks = [[*row.pack_sampler(row_sampler(each, 0)), each.position, -1, 1, 0] for each in samples.values()]
    out = torch.zeros((1, 2, len(tasks)), dtype=torch.float64, device=DEVICE)
    row.sample_and_score(torch.from_numpy(expected).to(DEVICE), ints(tasks), out)
    tokens, logprobs = out[0, 0].long().tolist(), row.log_softmax(logits)
    assert [each.sampled for each in outputs] == [Token(t, logprobs[n, t].item()) for n, t in enumerate(tokens)]
    assert rig.sampler.sampled_tokens[[*samples]].tolist() == tokens


def test_logits_are_processed_as_on_the_cpu_while_outputs_grow_and_slots_are_reused(monkeypatch):
    monkeypatch.setattr(cuda_sampler, "_ENTRIES", 50)
    rig, allowed = Rig(), mask([3, 31, 32, 63, *range(2000, VOCABULARY)])
    samples = {
        4: given(EVERYTHING, output=[3, 3, LAST], drafts=(3, 64, 64), allowed=allowed),
        0: given(Sampling(presence_penalty=1.5), prompt=range(9)),
        SLOTS - 1: given(Sampling(temperature=0, repetition_penalty=0.5), prompt=tuple(range(0, VOCABULARY, 30))),
        2: given(Sampling(frequency_penalty=-1), prompt=range(9), output=[7, 8] * 20),
        1: given(Sampling(logit_bias={0: 3}), prompt=range(9), output=range(5)),
    }
    check_against_the_cpu(rig, samples)

    for sample, more in zip(samples.values(), ([31], [2] * 32, [], [8, LAST] * 17, []), strict=True):
        sample.output.extend(more)
    samples[4] = attrs.evolve(samples[4], drafts=(32,))
    allowed[:] = ~allowed
    rig.sampler.warm_up()
    check_against_the_cpu(rig, samples)

    for slot in (4, 2):
        rig.sampler.begin(slot)
    other = attrs.evolve(EVERYTHING, logit_bias={5: 1}, top_k=0)
    check_against_the_cpu(rig, {2: given(other, output=[6]), 4: given(other, prompt=[2], choice=1), 0: samples[0]})


def test_tiles_graphs_and_neighbours_change_no_bit(monkeypatch):
    """The drafts of the second chunk straddle two tiles, and all are accepted."""
    alone, vocabulary = Rig(101, graphs=False), 101
    sampling, hidden = Sampling(**PENALTIES, top_p=0.9), normal(30, HIDDEN)
    expected, sample = [], given(sampling, output=[4, 4], allowed=mask([4, 5, 6, 100], vocabulary))
    for number in range(6, 10):
        (output,) = alone.run([decode(1, sample, top_logprobs=3)], hidden[number:])
        expected.append(output.sampled)
        sample = attrs.evolve(sample, output=[*sample.output, output.sampled.id])
    tokens = [each.id for each in expected]
    assert len(set(tokens)) > 1

    monkeypatch.setattr(cuda_sampler, "_MOST_RESULTS", 1000)
    for rig, top in [(Rig(vocabulary, tile_rows=8), 3), (Rig(vocabulary, tile_rows=16), vocabulary)]:
        chunks = [
            decode(0, given(Sampling(temperature=0), drafts=(1,) * 5)),
            decode(1, attrs.evolve(sample, output=[4, 4], drafts=tokens[:3]), top_logprobs=3),
        ]
        prompt = ScheduledChunk(slot=2, start=0, tokens=[0], pages=[], targets=tokens[:1], top_logprobs=top)
        _, verified, scored = rig.run([*chunks, prompt], torch.cat([hidden[:10], hidden[6:7]]))
        assert [*verified.accepted, verified.sampled] == expected
        (score,) = scored.scores
        assert attrs.evolve(score, top=score.top[:3]) == expected[0]
        assert len(dict(score.top)) == top
        assert not rig.sampler.sampled_tokens.any()


def test_each_seed_choice_and_position_has_its_own_noise():
    flat = Sampling(temperature=1000)
    samples = [given(flat), given(flat), given(flat, seed=6), given(flat, choice=1), given(flat, output=[0])]
    outputs = Rig().run([decode(slot, each) for slot, each in enumerate(samples)], normal(1, HIDDEN).expand(5, -1))
    first, again, *others = (each.sampled.id for each in outputs)
    assert first == again
    assert len({first, *others}) == 4


def test_processed_and_raw_rows_share_a_tile():
    """The second chunk verifies a draft, and the last asks for more alternatives than a graph has room for."""
    rig, hidden, allowed = Rig(101), normal(5, HIDDEN), [5, 9, 70]
    raw = given(Sampling(temperature=0.7))
    warm = given(attrs.evolve(raw.sampling, logprobs_mode="processed_logprobs"))
    (drafted,) = rig.run([decode(0, raw)], hidden[1:2])
    filtered = given(attrs.evolve(warm.sampling, top_k=2, logit_bias={5: 30, 9: 29}), allowed=mask(allowed, 101))
    logits = rig.logits(hidden)
    expected = logits * torch.tensor([1, *[1 / 0.7] * 4], device=DEVICE)[:, None]
    expected[4] = -torch.inf
    expected[4, [5, 9]] = (logits[4, [5, 9]] + torch.tensor([30, 29], device=DEVICE)) * torch.tensor(1 / 0.7)
    expected[3] = logits[3]
    logprobs = row.log_softmax(expected)
    for top in (3, 21):
        chunks = [
            decode(1, raw, top_logprobs=3),
            decode(2, attrs.evolve(warm, drafts=(drafted.sampled.id,)), top_logprobs=3),
            ScheduledChunk(slot=3, start=0, tokens=[0], pages=[], targets=[7], top_logprobs=3),
            decode(4, filtered, top_logprobs=top),
        ]
        first, verified, scored, last = rig.run(chunks, hidden)
        tokens = [first.sampled, *verified.accepted, verified.sampled, *scored.scores, last.sampled]
        for token, values, best in zip(tokens, logprobs.tolist(), row.top_tokens(logprobs, top).tolist(), strict=True):
            assert token.logprob == values[token.id]
            assert token.top == tuple((other, values[other]) for other in best[: len(token.top)])
        assert [value for _, value in last.sampled.top[2:]] == [-torch.inf] * (top - 2)


@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs"])
def test_a_row_without_a_token_says_why(mode):
    rig, hidden = Rig(101), normal(3, HIDDEN)
    hidden[1, 0] = torch.nan
    rig.sampler.sampled_tokens.fill_(7)
    samples = [given(Sampling(logprobs_mode=mode), allowed=mask(allowed, 101)) for allowed in ([], [9], [9])]
    outputs = rig.run([decode(slot, each) for slot, each in enumerate(samples)], hidden)
    assert [each.error and each.error.kind for each in outputs] == [
        ErrorKind.NO_TOKEN_ALLOWED,
        ErrorKind.NOT_FINITE,
        None,
    ]
    assert rig.sampler.sampled_tokens[:4].tolist() == [0, 0, 9, 7]
    with pytest.raises(ValueError, match="hidden states must be FP32"):
        rig.run([decode(0, samples[0])], hidden.bfloat16())


class Calls(TorchDispatchMode):
    """Counts the operations of torch that do work, and the launches of Triton kernels."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.counts = collections.Counter()
        monkeypatch.setattr(Kernel, "__getitem__", lambda *_: lambda *_, **__: self.counts.update(["kernel"]))

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if not operation.is_view and "empty" not in operation.__name__:
            self.counts[operation.__name__] += 1
        return operation(*arguments, **options or {})


def test_a_step_takes_the_same_few_calls_for_any_number_of_rows(monkeypatch):
    rig = Rig(101)
    rig.sampler.warm_up()
    assert all(graph._captured for graph in rig.sampler._graphs.values())
    sampling, hidden, steps = attrs.evolve(EVERYTHING, logit_bias={3: 1}), normal(SLOTS, HIDDEN), []
    calls = Calls(monkeypatch)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: calls.counts.update(["graph"]))
    for rows in (1, SLOTS):
        samples = [given(sampling, allowed=mask([1], 101)) for _ in range(rows)]
        chunks = [decode(slot, each, top_logprobs=20) for slot, each in enumerate(samples)]
        for slot in range(rows):
            rig.sampler.begin(slot)
        for _ in range(2):
            calls.counts.clear()
            with calls:
                rig.sampler.launch(chunks, hidden)
            steps.append(dict(calls.counts))
            for sample in samples:
                sample.output.append(1)
    first = {"copy_.default": 4, "kernel": 2, "graph": 1, "_to_copy.default": 1}
    later = {"copy_.default": 2, "graph": 1, "_to_copy.default": 1}
    assert steps == [first, later] * 2


class Rotating:
    """A constraint that forbids one of three tokens in turn, and refills one array."""

    def __init__(self):
        self._count, self._mask = 0, mask([], 101)

    def allowed(self):
        self._mask[:] = mask([token for token in (20, 21, 22) if token % 3 != self._count % 3], 101)
        return self._mask

    def accept(self, token):
        self._count += 1

    def rollback(self, tokens):
        self._count -= tokens


def test_an_engine_gives_the_same_tokens_alone_batched_preempted_and_with_drafts(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1}
    llama_model(num_hidden_layers=1, head_dim=64, vocab_size=101, **sizes).bfloat16().save_pretrained(tmp_path)
    settings = {"temperature": 0.9, "top_logprobs": 1, "logit_bias": {20: 30, 21: 30, 22: 30}, **PENALTIES}
    requests = [
        request([20, 21, 22] * 4 + [20], 7, sampling=settings, constraint=Rotating),
        request([20, 20, 21] * 4 + [22], 7, sampling=settings | {"top_k": 2, "logit_bias": {20: 30, 21: 29}}),
    ]

    def run(**options):
        options = {"device": "cuda", "kv_tokens": 256, "chunk_tokens": 16, "prefix_cache": False} | options
        with contextlib.closing(CudaRunner(tmp_path, EngineOptions(**options))) as backend:
            engine = Stepper(backend, **options)
            with contextlib.closing(engine.scheduler):
                return bits(engine.run(*requests)), engine.stats

    expected, _ = run(max_running=1, cuda_graphs=False)
    preempted, stats = run(max_running=2, kv_tokens=48, cuda_graphs=not INTERPRETED)
    assert preempted == expected
    assert stats.preemptions > 0
    drafted, stats = run(max_running=2, speculate="ngram", draft_tokens=2, adaptive_drafts=False)
    assert drafted == expected
    assert 0 < stats.draft_tokens_accepted < stats.draft_tokens
