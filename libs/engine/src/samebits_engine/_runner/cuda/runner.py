"""The model runner for a GPU. It chooses the kernels, declares their invariance, and knows how much memory is free."""

import gc
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import attrs
import numpy as np
import torch
import triton

import samebits_gdn_kernels.triton as gdn
import samebits_row_kernels.triton as row
from samebits_hicache import Copy, Move

from ..._api.images import Image
from ..._api.options import EngineOptions
from ..._backend import PoolSizes, ScheduledChunk
from ..._checkpoint.adapter import Adapter
from ..._checkpoint.weight_source import WeightSource
from ..._layers.shard import Shard
from ..._layers.sparse_attention import SparseAttentionConfig
from ..._models.registry import read_config
from ..image_encodings import VisionOptions
from ..model_runner import ModelRunner
from .accuracy import check_accuracy
from .context_check import check_context
from .delta_rule import declare_chunked
from .device import CudaDevice
from .flashinfer import SPLIT_TOKENS, FlashInfer
from .graph_runner import CudaGraphRunner
from .kernels import TritonKernels
from .lora_check import check_lora
from .pinned import PinnedBlocks, host_budget
from .sampler import CudaSampler
from .transfer import Transfers

_log = logging.getLogger(__name__)

_RESERVED_BYTES = 512 << 20  # For the gaps in torch's allocator, and the buffers that NCCL makes on first use.
_INTERPRETED_BYTES = 64 << 20
_INTERPRETED_SELF_TEST, _SELF_TEST = 66, 1090  # Just past a chunk; on a GPU also past a split of attention's keys.


class CudaRunner(ModelRunner):
    device: CudaDevice
    graph_runner_class = CudaGraphRunner
    sampler_class = CudaSampler
    cheap_rows = 64
    _lora_checked = False

    def __init__(
        self,
        folder: Path,
        options: EngineOptions,
        shard: Shard | None = None,
        weights: WeightSource | None = None,
        vision: VisionOptions | None = None,
    ) -> None:
        """Runs on the calling thread's current GPU."""
        if options.attention == "flashinfer" and read_config(folder).find(SparseAttentionConfig) is not None:
            raise ValueError("attention is 'flashinfer', which has no sparse attention; this model needs 'triton'")
        self._interpreted, self._options = bool(triton.knobs.runtime.interpret), options
        self._where = torch.device("cpu") if self._interpreted else torch.device("cuda", torch.cuda.current_device())
        card = "interpreter" if self._interpreted else "sm_{}{}".format(*torch.cuda.get_device_capability())
        arithmetic = ["cuda", card, "triton", triton.__version__, row.ARITHMETIC_VERSION, gdn.ARITHMETIC_VERSION]
        if chunked := options.gdn == "chunked":
            arithmetic.append("chunked")
        if flashinfer := FlashInfer(self._where) if options.attention == "flashinfer" else None:
            arithmetic += ["flashinfer", flashinfer.version, SPLIT_TOKENS]
        kernels = TritonKernels(self._where, chunked=chunked, flashinfer=flashinfer)
        self._formats = kernels.formats
        graphs = options.cuda_graphs and options.attention == "triton" and not (shard and shard.communicates)
        device = CudaDevice(self._where, kernels, graphs=graphs and self._captures())
        try:
            super().__init__(folder, device, arithmetic, options.quantize, shard, weights, vision)
        except torch.OutOfMemoryError as error:
            raise ValueError(f"the weights do not fit the GPU's free memory: {error}") from error
        payloads = self.cache_layout.payloads
        budget = host_budget(options.tiers, payloads, store=options.store is not None)
        self._pinned = PinnedBlocks(payloads, budget, pin=not self._interpreted)
        # The leader keeps the tiers, in ordinary memory, and does not tell the ranks whether there are any.
        is_rank = options.ranks > 1 or options.torchrun
        self._tiered = options.store is not None or options.tiers.host_cache > 0 or is_rank
        self._declare(options)

    def _captures(self) -> bool:
        return not self._interpreted

    def _declare(self, options: EngineOptions) -> None:
        tested = _INTERPRETED_SELF_TEST if self._interpreted else _SELF_TEST
        if (sparse := self.config.find(SparseAttentionConfig)) and not self._interpreted:
            tested += sparse.budget  # So that the indexer has to choose.
        self.info = attrs.evolve(
            self.info, memory_fraction=0.85, default_max_running=256, asynchronous=True, self_test_tokens=tested
        )
        if options.gdn == "chunked":
            self.info = declare_chunked(self.info, self.config, self.shard)
        if options.attention == "flashinfer":
            self.info = attrs.evolve(
                self.info, cut_grid=SPLIT_TOKENS, decode_equals_prefill=False, batch_invariant=False
            )
            _log.warning(
                "With FlashInfer, answers can change with the batch, with where a prompt is cut and with cache hits. "
                "Only the same steps give the same bits again. Prompts are reused in steps of %d tokens, "
                "generated tokens are not, and there are no CUDA graphs.",
                SPLIT_TOKENS,
            )

    def check_accuracy(self) -> None:
        """Raises `SelfTestError` if a kernel that it tries is far from its reference. Call it before `allocate`."""
        check_accuracy(self.device.kernels, self.config, self._formats, self._where)
        if self.shard.cp_size > 1 and self.cache_layout.page_bytes:
            most_rows = self._options.chunk_tokens if self.device.warms_up else 1
            check_context(self.config.attention, self.shard, most_rows, self._where)

    def free_bytes(self) -> int:
        return _INTERPRETED_BYTES if self._interpreted else self._measure_free_bytes()

    def _measure_free_bytes(self) -> int:
        """Set up everything but the pools, run the largest steps, and ask the driver what is left.

        So the figure allows for activations, scratch, logits, graphs, workspaces, staging and the kernels' own code.
        """
        step_tokens, running = self._options.chunk_tokens, self._options.max_running or self.info.default_max_running
        smallest = PoolSizes(pages=1, running=1, snapshots=0, step_tokens=step_tokens)
        largest = attrs.evolve(smallest, running=running)
        try:
            self._make_pools(smallest)
            self._bind(largest)
            torch.cuda.empty_cache()
            self._warm_up(largest)  # Again: a capture empties torch's cache, which is to hold the eager steps' scratch.
            free, _ = torch.cuda.mem_get_info(self._where)
        except torch.OutOfMemoryError as error:
            raise ValueError(
                f"a step of {step_tokens} tokens for {running} sequences does not fit the GPU's memory beside the "
                "weights: lower chunk_tokens or max_running"
            ) from error
        finally:
            self._unbind()
        counted_with_the_pools = running * self.sampler_class.slot_bytes(self.config)
        for_images = self._images.most_bytes(self.info.vision) if self._images and self.info.vision else 0
        return max(0, free + counted_with_the_pools - for_images - _RESERVED_BYTES)

    def _make_pools(self, pools: PoolSizes) -> None:
        self._close_transfers()
        super()._make_pools(pools)
        if self._tiered:
            self._transfers = Transfers(self.memory.blocks, self._pinned, self._where)

    def _close_transfers(self) -> None:
        if transfers := vars(self).pop("_transfers", None):
            transfers.close()

    def _bind(self, pools: PoolSizes) -> None:
        self._drop_graphs()
        self.device.new_graph_pool()
        super()._bind(pools)

    def hidden_states(self, chunks: Sequence[ScheduledChunk]) -> torch.Tensor:
        self._use_own_gpu()
        return super().hidden_states(chunks)

    def encode_image(self, key: str, image: Image | None, tokens: int) -> bytes | None:
        self._use_own_gpu()
        return super().encode_image(key, image, tokens)

    def update_weights(self, weights: Path | Mapping[str, torch.Tensor]) -> None:
        """The kernels, shapes and formats stay, so the tests that the start has run on them hold."""
        self._use_own_gpu()
        super().update_weights(weights)

    def _use_own_gpu(self) -> None:
        """The current GPU is a setting of each thread, and the engine's thread is not the one that loaded the model."""
        torch.get_device_module(self._where).set_device(self._where)

    def load_adapter(self, slot: int, adapter: Adapter | None) -> None:
        self._use_own_gpu()
        try:
            if adapter and not self._lora_checked:
                check_lora(self.config.hidden_size, self._where)
                self._lora_checked = True
            super().load_adapter(slot, adapter)
        except torch.OutOfMemoryError as error:
            advice = "lower kv_tokens or max_loras"
            raise ValueError(f"the adapter does not fit the GPU's free memory; {advice}: {error}") from error

    def host_buffer(self, size: int) -> memoryview:
        return np.empty(size, np.uint8).data

    def host_pieces(self, size: int) -> list[memoryview]:
        return self._pinned.take(size)

    def copy_out(self, moves: Sequence[Move]) -> Copy:
        return self._transfers.copy_out(moves)

    def copy_in(self, moves: Sequence[Move]) -> Copy:
        return self._transfers.copy_in(moves)

    def close(self) -> None:
        super().close()
        self._unbind()
        self._pinned.close()

    def _unbind(self) -> None:
        """Give back the graphs, the buffers and the staging ring. The layers keep their pools until they get others."""
        self._close_transfers()
        vars(self).pop("memory", None)
        self._drop_graphs()
        torch.cuda.empty_cache()

    def _drop_graphs(self) -> None:
        """They are in cycles of references, and one that was collected in the middle of a capture would break it."""
        vars(self).update(dict.fromkeys(("_graph_runner", "_sampler", "_drafter", "_feeders", "_adapters")))
        gc.collect()
