"""Where a GGUF file keeps each tensor that the layers ask for, and what llama.cpp's converter did to it.

Every tensor is accounted for from the header alone: one that is missing, misshapen or left over is refused by name.
"""

import enum
import itertools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from samebits_row_kernels import QuantFormat

from ..files import CheckpointError
from .header import StoredTensor
from .settings import HYBRIDS

_BUNDLED_BY_OLLAMA = "v.", "mm.", "mtp."
"""A vision tower, and an MTP module under names whose norms may or may not have their 1 added."""


class Encoding(enum.Enum):
    PLAIN = enum.auto()
    PLUS_ONE = enum.auto()
    """The weight of a zero-centred norm, with its 1 already added."""
    MINUS_EXP = enum.auto()
    """-exp(A_log)."""


@attrs.frozen(eq=False)
class View:
    """A tensor of the model, as some rows of a stored one. The rows of a vector are its values."""

    stored: StoredTensor
    shape: tuple[int, ...]
    first: int = 0
    order: np.ndarray | None = None
    """Where each row is, counted from `first`. By default they follow one another."""
    head_order: np.ndarray | None = None
    """If the columns are heads in another order, where each head is."""
    encoding: Encoding = Encoding.PLAIN
    scales: StoredTensor | None = None
    """One more factor for the whole matrix, or one for each expert's."""
    expert: int = 0
    columns: slice | None = None
    """If it has only some of the stored ones. It then reads as floats, since they may begin inside a block."""


class Layout:
    def __init__(
        self, path: Path, architecture: str, settings: Mapping[str, Any], tensors: Mapping[str, StoredTensor]
    ) -> None:
        self.views: dict[str, View] = {}
        self._path, self._architecture, self._settings, self._left = path, architecture, settings, dict(tensors)
        self._hidden: int = settings["hidden_size"]
        self._block = self._layer = ""  # The prefixes of names in the file, and in the model.
        self._add("embed_tokens.weight", "token_embd.weight", settings["vocab_size"], self._hidden)
        if not settings["tie_word_embeddings"]:
            self._add("lm_head.weight", "output.weight", settings["vocab_size"], self._hidden)
        self._final_norm()
        kinds = settings.get("layer_types") or ["full_attention"] * settings["num_hidden_layers"]
        for number, kind in enumerate(kinds):
            self._block, self._layer = f"blk.{number}.", f"layers.{number}."
            self._decoder_layer(recurrent=kind == "linear_attention")
        if architecture in HYBRIDS:
            self._mtp(len(kinds))
            self._left = {name: each for name, each in self._left.items() if not name.startswith(_BUNDLED_BY_OLLAMA)}
        if self._left:
            raise self._error(
                f"the model has no place for {len(self._left)} of its tensors, such as {min(self._left)!r}"
            )

    def _final_norm(self) -> None:
        self._norm("norm", "output_norm")

    def _layer_norms(self) -> None:
        self._norm("input_layernorm", "attn_norm")
        self._norm("post_attention_layernorm", "post_attention_norm" if self._architecture in HYBRIDS else "ffn_norm")

    def _decoder_layer(self, *, recurrent: bool) -> None:
        self._layer_norms()
        if recurrent:
            self._gated_delta_net()
        else:
            self._attention()
        if "num_experts" in self._settings and not (self._has("ffn_gate.weight") and self._settings["mlp_only_layers"]):
            self._experts()
        else:
            self._mlp("mlp", "", self._settings["intermediate_size"])

    def _mtp(self, number: int) -> None:
        """The MTP module is the block after the last layer."""
        self._block, self._layer = f"blk.{number}.", "mtp."
        if not self._has("nextn.eh_proj.weight"):
            return
        self._mtp_ends()
        self._layer = "mtp.layers.0."
        self._decoder_layer(recurrent=False)
        # A head of its own, or a second block, is refused only when the module is used.
        for name in [name for name in self._left if name.startswith((f"{self._block}nextn.", f"blk.{number + 1}."))]:
            stored = self._left.pop(name)
            self.views[f"mtp.{name}"] = View(stored, stored.shape)

    def _mtp_ends(self) -> None:
        """What comes before the module's layer, and after it."""
        self._add("fc.weight", "nextn.eh_proj.weight", self._hidden, 2 * self._hidden)
        self._norm("pre_fc_norm_embedding", "nextn.enorm")
        self._norm("pre_fc_norm_hidden", "nextn.hnorm")
        self._norm("norm", "nextn.shared_head_norm")

    def _attention(self) -> None:
        settings, size, architecture = self._settings, self._settings["head_dim"], self._architecture
        width, kv_width = settings["num_attention_heads"] * size, settings["num_key_value_heads"] * size
        rows = {"q": 2 * width if architecture in HYBRIDS else width, "k": kv_width, "v": kv_width}
        biased = settings["attention_bias"] or architecture == "qwen2"
        for suffix, columns in [("weight", [self._hidden]), ("bias", [])][: 1 + biased]:
            parts = {f"attn_{letter}.{suffix}": count for letter, count in rows.items()}
            for letter, view in zip(rows, self._joined(f"attn_qkv.{suffix}", parts, *columns), strict=True):
                # llama.cpp rotates neighbours, so its Llama files interleave the two halves of each head.
                order = _transposed(rows[letter] // size, size // 2, 2, 1) if architecture == "llama" else None
                self._put(f"self_attn.{letter}_proj.{suffix}", view, order=None if letter == "v" else order)
        self._add("self_attn.o_proj.weight", "attn_output.weight", self._hidden, width)
        if settings["attention_bias"]:
            self._add("self_attn.o_proj.bias", "attn_output.bias", self._hidden)
        if architecture not in ("llama", "qwen2"):
            self._norm("self_attn.q_norm", "attn_q_norm", size)
            self._norm("self_attn.k_norm", "attn_k_norm", size)

    def _gated_delta_net(self) -> None:
        key_heads, heads, key_dim, value_dim, conv_width = (
            self._settings[f"linear_{name}"]
            for name in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
        )
        keys, values, hidden = 2 * key_heads * key_dim, heads * value_dim, self._hidden
        conv = self._take("ssm_conv1d.weight", keys + values, 1, conv_width)
        by_head = by_value = by_channel = None
        if self._architecture != "qwen3next" and 1 < key_heads < heads:
            # Value heads are tiled: first one for each key head, then a second for each, and so on.
            by_head, by_value = (_transposed(1, heads // key_heads, key_heads, size) for size in (1, value_dim))
            by_channel = np.concatenate([np.arange(keys), keys + by_value])
        if self._architecture == "qwen3next" and self._has("ssm_in.weight"):
            self._add("linear_attn.in_proj_qkvz.weight", "ssm_in.weight", keys + 2 * values, hidden)
        else:
            parts = {"attn_qkv.weight": keys + values, "attn_gate.weight": values}
            qkv, z = self._joined("attn_qkv_gate.weight", parts, hidden)
            self._put("linear_attn.in_proj_qkv.weight", qkv, order=by_channel)
            self._put("linear_attn.in_proj_z.weight", z, order=by_value)
        if self._architecture == "qwen3next":
            self._add("linear_attn.in_proj_ba.weight", "ssm_ba.weight", 2 * heads, hidden)
        else:
            b, a = self._joined("ssm_beta_alpha.weight", {"ssm_beta.weight": heads, "ssm_alpha.weight": heads}, hidden)
            self._put("linear_attn.in_proj_b.weight", b, order=by_head)
            self._put("linear_attn.in_proj_a.weight", a, order=by_head)
        self._put("linear_attn.conv1d.weight", conv, order=by_channel)
        self._add("linear_attn.A_log", "ssm_a", heads, order=by_head, encoding=Encoding.MINUS_EXP)
        self._add("linear_attn.dt_bias", "ssm_dt" if self._has("ssm_dt") else "ssm_dt.bias", heads, order=by_head)
        self._add("linear_attn.norm.weight", "ssm_norm.weight", value_dim)
        self._add("linear_attn.out_proj.weight", "ssm_out.weight", hidden, values, head_order=by_head)

    def _mlp(self, module: str, suffix: str, size: int) -> None:
        self._add(f"{module}.gate_proj.weight", f"ffn_gate{suffix}.weight", size, self._hidden)
        self._add(f"{module}.up_proj.weight", f"ffn_up{suffix}.weight", size, self._hidden)
        self._add(f"{module}.down_proj.weight", f"ffn_down{suffix}.weight", self._hidden, size)

    def _experts(self) -> None:
        count, size, hidden = self._settings["num_experts"], self._settings["moe_intermediate_size"], self._hidden
        self._add("mlp.gate.weight", "ffn_gate_inp.weight", count, hidden)
        if shared := self._settings.get("shared_expert_intermediate_size"):
            self._add("mlp.shared_expert_gate.weight", "ffn_gate_inp_shexp.weight", 1, hidden)
            self._mlp("mlp.shared_expert", "_shexp", shared)
        if self._has("ffn_gate_up_exps.weight"):
            gate = self._take("ffn_gate_up_exps.weight", count, 2 * size, hidden)
            up = attrs.evolve(gate, first=size)
        else:
            gate, up = (self._take(f"ffn_{name}_exps.weight", count, size, hidden) for name in ("gate", "up"))
        down = self._take("ffn_down_exps.weight", count, hidden, size)
        for name, stack, rows in (("gate", gate, size), ("up", up, size), ("down", down, hidden)):
            _, stride, columns = stack.shape
            for expert in range(count):
                self.views[f"{self._layer}mlp.experts.{expert}.{name}_proj.weight"] = View(
                    stack.stored, (rows, columns), stack.first + expert * stride, scales=stack.scales, expert=expert
                )

    def _norm(self, name: str, stored: str, size: int | None = None) -> None:
        encoding = Encoding.PLUS_ONE if self._architecture in HYBRIDS else Encoding.PLAIN
        self._add(f"{name}.weight", f"{stored}.weight", size or self._hidden, encoding=encoding)

    def _joined(self, joined: str, parts: Mapping[str, int], *columns: int) -> list[View]:
        """Tensors with these numbers of rows, which the file has either apart, or one after another as `joined`."""
        if not self._has(joined):
            return [self._take(name, rows, *columns) for name, rows in parts.items()]
        whole, starts = self._take(joined, sum(parts.values()), *columns), itertools.accumulate([0, *parts.values()])
        return [attrs.evolve(whole, shape=(rows, *columns), first=next(starts)) for rows in parts.values()]

    def _has(self, stored: str) -> bool:
        return self._block + stored in self._left

    def _add(self, name: str, stored: str, *shape: int, **changes: Any) -> None:
        self._put(name, self._take(stored, *shape), **changes)

    def _put(self, name: str, view: View, **changes: Any) -> None:
        self.views[self._layer + name] = attrs.evolve(view, **changes)

    def _take(self, name: str, *shape: int) -> View:
        """The converter drops dimensions of size 1."""
        if (stored := self._left.pop(self._block + name, None)) is None:
            raise self._error(f"the tensor {self._block}{name} is missing")
        if [size for size in stored.shape if size > 1] != [size for size in shape if size > 1] or (
            len(shape) > 1 and stored.shape[-1] != shape[-1]
        ):
            raise self._error(f"{stored.name} has the shape {list(stored.shape)}, but the settings imply {list(shape)}")
        return View(stored, shape, scales=self._take_scales(stored, shape))

    def _take_scales(self, matrix: StoredTensor, shape: tuple[int, ...]) -> StoredTensor | None:
        """NVFP4's second level. Its `input_scale` serves only to round activations to FP4, which is not done here."""
        form, stem = matrix.type.format, matrix.name.removesuffix(".weight")
        if not isinstance(form, QuantFormat) or len(form.scales) > 1 or form.mins or len(shape) < 2:
            return None
        self._left.pop(f"{stem}.input_scale", None)
        scales = self._left.pop(f"{stem}.scale", None)
        if scales and math.prod(scales.shape) != (count := math.prod(shape[:-2])):
            raise self._error(f"{scales.name} has the shape {list(scales.shape)}, but only {[count]} is supported")
        return scales

    def _error(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self._path}: {cause}")


def _transposed(*shape: int) -> np.ndarray:
    """The places in an array of these four sizes, in the order that swaps its middle two."""
    return np.arange(math.prod(shape)).reshape(shape).swapaxes(1, 2).reshape(-1)
