"""What the layout of a `qwen4exp` file adds to a hybrid's: streams in place of norms, indexers and an n-gram table."""

import math

from ..weight_source import NGRAM_TABLE
from .layout import Layout, View

_TABLE = "per_layer_token_embd"


class Qwen4Layout(Layout):
    @property
    def _width(self) -> int:
        return int(self._settings["hc_count"]) * self._hidden

    def _final_norm(self) -> None:
        self._hyper_connection("hyper_connection_mixer", "output_hc", writes=False)
        for number in self._settings["ple_layer_ids"]:
            self._ngram_embedding(number - 1)

    def _layer_norms(self) -> None:
        self._hyper_connection("attn_hyper_connection", "hc_attn")
        self._hyper_connection("mlp_hyper_connection", "hc_ffn")

    def _mtp_ends(self) -> None:
        """The converter puts the two projections side by side."""
        both = self._take("nextn.eh_proj.weight", self._hidden, 2 * self._hidden)
        for half, name in enumerate(("fc_embedding", "fc_hidden")):
            columns = slice(half * self._hidden, (half + 1) * self._hidden)
            self._put(f"{name}.weight", both, shape=(self._hidden, self._hidden), columns=columns)
        self._norm("pre_fc_norm_embedding", "nextn.enorm")
        self._norm("pre_fc_norm_hidden", "nextn.hnorm", self._width)
        self._hyper_connection("hyper_connection_mixer", "nextn.hc_head", writes=False)

    def _attention(self) -> None:
        super()._attention()
        size = self._settings["indexer_head_dim"]
        for letter, heads in (("q", self._settings["indexer_n_heads"]), ("k", 1)):
            projection = f"indexer.{letter}_proj.weight"
            self._add(f"self_attn.{projection}", projection, heads * size, self._hidden)
            self._norm(f"self_attn.indexer.{letter}_layernorm", f"indexer.{letter}_norm", size)

    def _hyper_connection(self, module: str, stored: str, *, writes: bool = True) -> None:
        rank = self._settings["hc_lowrank"]
        self._norm(f"{module}.hc_norm", f"{stored}_norm", self._width)
        self._add(f"{module}.input_mix_weight_up.weight", f"{stored}_up.weight", self._width, rank)
        parts = {f"{stored}_down.weight": rank} | (
            {f"{stored}_inject.weight": self._settings["hc_count"]} if writes else {}
        )
        views = self._joined(f"{stored}_down_inject.weight", parts, self._width)
        for name, view in zip(("input_mix_weight_down", "block_inject_weight"), views, strict=False):
            self._put(f"{module}.{name}.weight", view)

    def _ngram_embedding(self, number: int) -> None:
        """The table belongs to no block. One that was FP8 has a scale, whatever its type is now."""
        settings, table, scale = (
            self._settings,
            self._left.pop(f"{_TABLE}.weight"),
            self._left.pop(f"{_TABLE}.scale", None),
        )
        size, heads = settings["ple_embed_dim"], len(settings["ngram_hash"][1])
        if table.shape != (table.rows, size // heads):
            raise self._error(
                f"{table.name} has the shape {list(table.shape)}, but its rows must have {size // heads} values"
            )
        if scale and math.prod(scale.shape) != 1:
            raise self._error(f"{scale.name} has the shape {list(scale.shape)}, but only [1] is supported")
        self._block, self._layer = f"blk.{number}.", f"layers.{number}.ple."
        self._put(f"ple_embedding.{NGRAM_TABLE}", View(table, table.shape, scales=scale))
        self._add("key_proj.weight", "ple_key.weight", self._width, size)
        self._add("value_proj.weight", "ple_value.weight", self._hidden, size)
        self._add("conv1d.weight", "ple_conv1d.weight", self._width, 1, settings["ple_conv_kernel_size"])
        for name in ("key", "query", "conv"):
            self._norm(f"norm_{name}", f"ple_norm_{name}", self._width)
