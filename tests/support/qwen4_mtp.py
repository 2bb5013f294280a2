"""Qwen4's MTP module, as the oracle. It is made of `transformers`' layers. Row t pairs streams t with token t + 1."""

import copy

import torch
from transformers.masking_utils import create_compression_mask

from checkpoints import _randomised


class StreamsMtp(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        body, hidden = model.model, model.config.hidden_size
        self.fc_embedding, self.fc_hidden = (torch.nn.Linear(hidden, hidden, bias=False) for _ in range(2))
        self.hyper_connection_mixer = copy.deepcopy(body.hyper_connection_mixer)
        self.pre_fc_norm_hidden = copy.deepcopy(body.hyper_connection_mixer.hc_norm)
        self.pre_fc_norm_embedding = type(self.pre_fc_norm_hidden)(hidden, eps=model.config.rms_norm_eps)
        self.layers = torch.nn.ModuleList([copy.deepcopy(body.layers[-1])])
        _randomised(self, seed=1)

    def forward(self, model, streams, tokens):
        """Its own streams, for [1, rows, width] of the model's."""
        embedded = self.fc_embedding(self.pre_fc_norm_embedding(model.model.embed_tokens(tokens)))
        each = self.fc_hidden(self.pre_fc_norm_hidden(streams).unflatten(-1, (model.config.hc_count, -1)))
        angles = model.model.rotary_emb(embedded, torch.arange(tokens.shape[1]).expand(3, 1, -1))
        mask = create_compression_mask(config=model.config, inputs_embeds=embedded, attention_mask=None, cache=None)
        return self.layers[0]((each + embedded[:, :, None]).flatten(2), position_embeddings=angles, attention_mask=mask)


@torch.no_grad()
def draft_logprobs(model, mtp, known, drafts):
    """For each draft after the `known` tokens, the distribution that the module gives its place."""
    seen, tokens, found = [], known[1:], []
    with model.model.hyper_connection_mixer.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs)):
        model.model(torch.tensor([known[:-1]]), use_cache=False)
    for draft in drafts:
        seen.append(mtp(model, torch.cat(seen, 1), torch.tensor([tokens]))[:, -1:])
        found.append(model.lm_head(mtp.hyper_connection_mixer(seen[-1]))[0, 0].log_softmax(-1))
        tokens = [*tokens, draft]
    return found
