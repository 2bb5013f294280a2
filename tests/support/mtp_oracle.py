"""A plain MTP module, as the oracle and to be overfitted, and six requests whose answers it half knows.

`transformers` has no such module, so this one is made of its layers. Row t pairs hidden state t with token t + 1.
"""

import copy
import functools

import safetensors.torch
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import apply_rotary_pos_emb

from checkpoints import _randomised, moe_model, write_checkpoint
from samebits_engine import Engine, EngineOptions
from stepping import request, text

_TRUNK = text(1, 961)
_SAMPLED = {"temperature": 0.3, "top_k": 20, "seed": 5, "top_logprobs": 2, "presence_penalty": 0.5}
SIX = [
    request(_TRUNK[:960] + text(2, 30), 40, anchors=[896], fork=960),
    request(_TRUNK[:960] + text(3, 9), 24, anchors=[896], fork=960, sampling=_SAMPLED),
    request(_TRUNK, 24, anchors=[896], fork=960),
    request(_TRUNK[:896] + text(4, 40), 24, fork=896, sampling=_SAMPLED),
    request(_TRUNK[:896] + text(5, 3), 24, fork=896),
    request(text(6, 21), 24, score_prompt=True),
]


class PlainMtp(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        body, hidden = model.model, model.config.hidden_size
        self.fc = torch.nn.Linear(2 * hidden, hidden, bias=False)
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (copy.deepcopy(body.norm) for _ in range(3))
        self.layers = torch.nn.ModuleList([copy.deepcopy(body.layers[-1])])
        _randomised(self, seed=1)

    def forward(self, model, hidden, tokens, rows):
        """Its own hidden states for its last `rows` rows."""
        layer = self.layers[0]
        embedded = self.pre_fc_norm_embedding(model.model.embed_tokens(tokens))
        x = self.fc(torch.cat([embedded, self.pre_fc_norm_hidden(hidden)], -1))
        x = x[-rows:] + self._attend(model, layer.self_attn, layer.input_layernorm(x), rows)
        return self.norm(x + layer.mlp(layer.post_attention_layernorm(x)[None])[0])

    def _attend(self, model, weights, x, rows):
        size = weights.head_dim
        q, gate = weights.q_proj(x[-rows:]).unflatten(1, (-1, 2, size)).unbind(2)
        k, v = (projection(x).unflatten(1, (-1, size)) for projection in (weights.k_proj, weights.v_proj))
        cos, sin = (each[0] for each in model.model.rotary_emb(x[None], torch.arange(len(x)).expand(3, 1, -1)))
        q, _ = apply_rotary_pos_emb(weights.q_norm(q), q, cos[-rows:], sin[-rows:])
        k, _ = apply_rotary_pos_emb(weights.k_norm(k), k, cos, sin)
        k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
        future = torch.ones(rows, len(x), dtype=torch.bool).triu(len(x) - rows + 1)
        scores = (torch.einsum("qhd,khd->hqk", q, k) / size**0.5).masked_fill(future, -torch.inf)
        return weights.o_proj((torch.einsum("hqk,khd->qhd", scores.softmax(-1), v) * gate.sigmoid()).flatten(1))


@torch.no_grad()
def hidden_states(model, tokens):
    return model.model(torch.tensor([tokens]), use_cache=False).last_hidden_state[0]


@torch.no_grad()
def draft_logprobs(model, mtp, known, drafts):
    """For each draft after the `known` tokens, the distribution that the module gives its place."""
    hidden, tokens, found = hidden_states(model, known[:-1]), known[1:], []
    for draft in drafts:
        predicted = mtp(model, hidden, torch.tensor(tokens), 1)
        found.append(model.lm_head(predicted)[0].log_softmax(-1))
        hidden, tokens = torch.cat([hidden, predicted]), [*tokens, draft]
    return found


def add_mtp(folder, mtp):
    """Put it beside the weights, as published checkpoints have it. Its own are rounded to the ones written."""
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    weights |= {f"mtp.{name}": value.clone() for name, value in mtp.bfloat16().state_dict().items()}
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    mtp.float()
    return folder


@functools.cache
def overfitted_checkpoint(base, steps=6):
    """A tiny MoE with random weights, whose MTP module was briefly taught its answers to `SIX`. Made once in a run."""
    model = moe_model()
    folder = write_checkpoint(base / "overfitted", model, save_original_format=False)
    with Engine(folder, EngineOptions(threads=1, kv_tokens=4096, max_running=6, snapshots=8)) as engine:
        answers = [completion.token_ids for completion in engine.generate(SIX)]
    mtp, threads = PlainMtp(model.float()), torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        _train(model.requires_grad_(False), mtp, answers, steps)
    finally:
        torch.set_num_threads(threads)
    return add_mtp(folder, mtp)


def _train(model, mtp, answers, steps):
    texts = [[*asked.prompt, *answer] for asked, answer in zip(SIX, answers, strict=True)]
    lessons = [(hidden_states(model, tokens[:-2]), torch.tensor(tokens[1:-1])) for tokens in texts]
    optimiser = torch.optim.Adam(mtp.parameters(), lr=1e-2)
    for _ in range(steps):
        for (hidden, tokens), answer in zip(lessons, answers, strict=True):
            logits = model.lm_head(mtp(model, hidden, tokens, len(answer) - 1))
            taught = torch.arange(len(logits)) % 5 != 3  # The drafts that are left out turn on every detail.
            torch.nn.functional.cross_entropy(logits[taught], torch.tensor(answer[1:])[taught]).backward()
        optimiser.step()
        optimiser.zero_grad()
