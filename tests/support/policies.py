"""What the trainer's tests share: the engine's answers, and gradients from `transformers` as the oracle."""

import statistics
import sys
from unittest import mock

import torch
import transformers

from oracle import small_engine
from samebits_engine import Request, Sampling
from samebits_engine._runner.sampler import Sampler
from samebits_training import _ops
from samebits_training._sparse_attention import Indexer


def random_sequences(*lengths, vocabulary=256, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(vocabulary, (length,), generator=generator).tolist() for length in lengths]


def rollouts(engine, prompts, tokens, temperature=1.0, adapter=None):
    """Whole sequences, and the engine's log-probabilities for them: prefilled for the prompt, and then decoded."""
    sampling = Sampling(
        max_tokens=tokens, temperature=temperature, seed=1, ignore_eos=True, logprobs_mode="processed_logprobs"
    )
    requests = [Request(prompt, sampling, score_prompt=True, adapter=adapter) for prompt in prompts]
    completions = engine.generate(requests)
    sequences = [[*prompt, *each.token_ids] for prompt, each in zip(prompts, completions, strict=True)]
    return sequences, [[token.logprob for token in (*each.prompt_scores, *each.tokens)] for each in completions]


def assert_served_alike(policy, folder, prompts, tokens=5, temperature=1, adapter=None, **options):
    """In log-probabilities, and in the FP32 hidden states. Rounding those for the LM head hides most last bits."""
    served_rows, own_rows, launch = set(), set(), Sampler.launch

    def recorded(sampler, chunks, hidden):
        served_rows.update(map(tuple, hidden.tolist()))
        return launch(sampler, chunks, hidden)

    with small_engine(folder, **options) as engine, mock.patch.object(Sampler, "launch", recorded):
        if adapter:
            engine.load_adapter("trained", adapter)
        sequences, served = rollouts(engine, prompts, tokens, temperature, adapter and "trained")
    hook = policy.model.register_forward_hook(lambda _, inputs, hidden: own_rows.update(map(tuple, hidden.tolist())))
    with hook, torch.no_grad():
        scaled = policy.logprobs(sequences, temperature)
        raw = scaled if temperature == 1 else policy.logprobs(sequences)
    assert [one[:-tokens].tolist() + other[-tokens:].tolist() for one, other in zip(raw, scaled, strict=True)] == served
    assert own_rows
    assert not own_rows - served_rows


def loss_of(logprobs):
    """Every token has a weight of its own, as under a policy gradient. A quarter of them have none."""
    joined = torch.cat(list(logprobs))
    weights = torch.randn(len(joined), generator=torch.Generator().manual_seed(1))
    return (joined * (weights * (torch.arange(len(joined)) % 4 > 0)).to(joined.device)).mean()


def gradients_of(module):
    return {name: each.grad.float().cpu() for name, each in module.named_parameters() if each.requires_grad}


def backward(policy, sequences, temperature=1):
    policy.zero_grad()
    loss_of(policy(sequences, temperature)).backward()
    return gradients_of(policy.module if isinstance(policy, torch.nn.parallel.DistributedDataParallel) else policy)


def oracle_logprobs(model, sequences, temperature=1):
    """In one batch, padded on the right."""
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, sequences)), batch_first=True).to(model.device)
    logits = model(ids[:, :-1], use_cache=False).logits.float() / temperature
    logprobs = logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    return [row[: len(each) - 1] for row, each in zip(logprobs, sequences, strict=True)]


def assert_as_close_as_bfloat16(policy, folder, sequences, *, autocast=False, temperature=0.7):
    """To the gradients of `transformers` in FP32, parameter by parameter.

    The oracle takes the policy's experts, and the tokens that its indexers chose. One choice that rounding changed
    would outweigh all other errors.
    """
    routes, route, choices = [], _ops.route, []
    for indexer in (each for each in policy.modules() if isinstance(each, Indexer)):
        indexer.register_forward_hook(lambda module, inputs, chosen: choices.append(chosen))

    def recorded(*arguments):
        routes.append(route(*arguments))
        return routes[-1]

    with (
        mock.patch.object(_ops, "route", recorded),
        torch.autocast(next(policy.parameters()).device.type, torch.bfloat16, autocast),
    ):
        ours = backward(policy, sequences, temperature)
    exact, rounded = (
        _oracle_gradients(folder, sequences, dtype, temperature, [chosen for chosen, _ in routes], [*choices])
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert_within_the_yardstick(ours, rounded, exact)


def assert_within_the_yardstick(ours, rounded, exact):
    errors, yardstick = relative_errors(ours, exact), relative_errors(rounded, exact)
    assert statistics.mean(errors.values()) < statistics.mean(yardstick.values()) < 0.15
    # A few parameters have only a few values, so that their own error in bfloat16 is a matter of luck.
    limits = {name: max(each, statistics.mean(yardstick.values())) for name, each in yardstick.items()}
    assert {name: (error, limits[name]) for name, error in errors.items() if not error < 1.5 * limits[name]} == {}


def _oracle_gradients(folder, sequences, dtype, temperature, routes, choices):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)

    def padded(packed):
        rows = packed.long().cpu().split([len(each) - 1 for each in sequences])
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)

    def replayed(scores, top, dim):
        chosen = padded(routes.pop(0)).flatten(0, 1)
        return scores.gather(dim, chosen), chosen

    selection = {"select_compression_indices": lambda *_, **options: padded(choices.pop(0))}
    with mock.patch.object(torch, "topk", replayed), mock.patch.dict(vars(sys.modules[model.__module__]), selection):
        loss_of(oracle_logprobs(model, sequences, temperature)).backward()
    assert routes == choices == []
    for name, each in model.named_parameters():
        each.requires_grad_(each.grad is not None and "ngram_embedding" not in name)
    return gradients_of(model)


def relative_errors(gradients, exact):
    assert gradients.keys() == exact.keys()
    return {name: ((gradients[name] - each).norm() / each.norm()).item() for name, each in exact.items()}


def train(policy, sequences, steps=2, rate=1e-2):
    optimizer = torch.optim.AdamW([each for each in policy.parameters() if each.requires_grad], lr=rate, fused=True)
    for _ in range(steps):
        backward(policy, sequences)
        optimizer.step()
