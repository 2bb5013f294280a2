"""The Qwen3.5 models of a run, and the tensors and bytes that follow from their configs. Needs no torch."""

import math

import attrs

from published_shapes import SHAPES, shortened

_CONV_WIDTH = 4
_SHAPES = SHAPES | {"served": shortened(SHAPES["9B"]) | {"vocab_size": 512}}
"""The served model is written to disk. It is small, but shares most of its compiled kernels with the 9B."""
_TINY = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}


@attrs.frozen
class Model:
    name: str
    config: dict

    @classmethod
    def named(cls, name, rehearsal):
        config = _SHAPES[name]
        if rehearsal:
            tiny = {key: value for key, value in _TINY.items() if key in config}
            config = shortened(config) | tiny | {"vocab_size": 512 if name == "served" else 64}
        return cls(name, config)

    def __getitem__(self, key):
        return self.config[key]

    @property
    def has_experts(self):
        return "num_experts" in self.config

    @property
    def weight_bytes(self):
        """With room for an MTP module, which is about one more layer."""
        layers = _bytes(self.layer_tensors())
        return _bytes(self.tensors()) + layers // self["num_hidden_layers"]

    @property
    def state_bytes(self):
        """Of one sequence's FP32 recurrent states, without the convolution's."""
        state = self["linear_num_value_heads"] * self["linear_key_head_dim"] * self["linear_value_head_dim"]
        return 4 * state * (self["num_hidden_layers"] - self._attention_layers)

    @property
    def kv_bytes(self):
        """For one token."""
        return 2 * 2 * self["num_key_value_heads"] * self["head_dim"] * self._attention_layers

    @property
    def decode_bytes(self):
        """The weights that one token's step reads: the LM head and the layers, with only the chosen experts."""
        return 2 * self["vocab_size"] * self["hidden_size"] + _bytes(self.layer_tensors(active=True))

    def tensors(self):
        """The shape of each tensor of a checkpoint without MTP, by name."""
        matrices = ["embed_tokens.weight"] + ["lm_head.weight"] * (not self["tie_word_embeddings"])
        outer = dict.fromkeys(matrices, (self["vocab_size"], self["hidden_size"]))
        return outer | {"norm.weight": (self["hidden_size"],)} | self.layer_tensors()

    def layer_tensors(self, *, active=False):
        """With `active`, only as many experts as a token uses."""
        norms = {f"{name}_layernorm.weight": (self["hidden_size"],) for name in ("input", "post_attention")}
        tensors = {}
        for layer in range(self["num_hidden_layers"]):
            mixer = self._gated_delta_net() if (layer + 1) % self["full_attention_interval"] else self._attention()
            tensors |= _within(f"layers.{layer}", norms | mixer | _within("mlp", self._feed_forward(active)))
        return tensors

    @property
    def _attention_layers(self):
        return self["num_hidden_layers"] // self["full_attention_interval"]

    def _attention(self):
        hidden, size = self["hidden_size"], self["head_dim"]
        queries, keys = self["num_attention_heads"] * size, self["num_key_value_heads"] * size
        shapes = {"q_proj": (2 * queries, hidden), "k_proj": (keys, hidden), "v_proj": (keys, hidden)}
        shapes |= {"o_proj": (hidden, queries), "q_norm": (size,), "k_norm": (size,)}
        return {f"self_attn.{name}.weight": shape for name, shape in shapes.items()}

    def _gated_delta_net(self):
        hidden, heads, size = self["hidden_size"], self["linear_num_value_heads"], self["linear_value_head_dim"]
        channels = 2 * self["linear_num_key_heads"] * self["linear_key_head_dim"] + heads * size
        outputs = {"qkv": channels, "z": heads * size, "a": heads, "b": heads}
        shapes = {f"in_proj_{name}.weight": (count, hidden) for name, count in outputs.items()}
        shapes |= {"conv1d.weight": (channels, 1, _CONV_WIDTH), "A_log": (heads,), "dt_bias": (heads,)}
        return _within("linear_attn", shapes | {"norm.weight": (size,), "out_proj.weight": (hidden, heads * size)})

    def _feed_forward(self, active):
        hidden = self["hidden_size"]

        def mlp(size):
            return {
                "gate_proj.weight": (size, hidden),
                "up_proj.weight": (size, hidden),
                "down_proj.weight": (hidden, size),
            }

        if not self.has_experts:
            return mlp(self["intermediate_size"])
        shapes = {"gate.weight": (self["num_experts"], hidden), "shared_expert_gate.weight": (1, hidden)}
        for expert in range(self["num_experts_per_tok" if active else "num_experts"]):
            shapes |= _within(f"experts.{expert}", mlp(self["moe_intermediate_size"]))
        return shapes | _within("shared_expert", mlp(self["shared_expert_intermediate_size"]))


def _within(module, tensors):
    return {f"{module}.{name}": shape for name, shape in tensors.items()}


def _bytes(tensors):
    return 2 * sum(map(math.prod, tensors.values()))
