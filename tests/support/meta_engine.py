"""The real `Engine` on a GPU that is not there, to see which kernels it launches.

Its tensors are on the meta device, and whatever it reads back from them is zero. Its launches must be intercepted.
"""

import contextlib
import json
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from adapter_tensors import distinct_shapes, lora_tensors
from random_weights import RandomWeights
from samebits_engine import Engine, EngineOptions, Request, Sampling

_META = torch.device("meta")
_MEMORY = 80 << 30
_SAMPLINGS = [
    {"temperature": 0, "top_logprobs": 5},
    {"temperature": 1, "min_p": 0.1, "logit_bias": {1: 2}, "repetition_penalty": 1.1},
    {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "presence_penalty": 1.5},
]


class _CudaIsMeta(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        if function is torch.device and arguments[:1] == ("cuda",):
            return _META
        return function(*arguments, **options or {})


def _nothing(*_, **__):
    pass


@contextlib.contextmanager
def meta_engine(config, architecture, **options):
    """Without CUDA graphs, which hold the same kernels as eager steps."""
    to, to_float = torch.Tensor.to, torch.Tensor.__float__

    def move(tensor, *arguments, **settings):
        if tensor.is_meta and arguments[:1] == ("cpu",):
            return torch.zeros(tensor.shape, dtype=tensor.dtype)
        return to(tensor, *arguments, **settings)

    cuda = {
        "is_available": lambda: True,
        "current_device": lambda: 0,
        "get_device_capability": lambda *_: divmod(architecture, 10),
        "get_device_properties": lambda *_: SimpleNamespace(total_memory=_MEMORY, multi_processor_count=132),
        "mem_get_info": lambda *_: (_MEMORY, _MEMORY),
        "empty_cache": _nothing,
    }
    api = SimpleNamespace(set_device=_nothing, Event=lambda: SimpleNamespace(record=_nothing, synchronize=_nothing))
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.object(torch, "get_device_module", return_value=api),
        mock.patch.object(torch.Tensor, "to", move),
        mock.patch.object(torch.Tensor, "__float__", lambda tensor: 0.0 if tensor.is_meta else to_float(tensor)),
        mock.patch("samebits_engine._checkpoint.formats.SafetensorsWeights", return_value=RandomWeights(_META)),
        mock.patch("samebits_engine._engine.check_invariance"),
    ):
        Path(folder, "config.json").write_text(json.dumps(config))
        with _CudaIsMeta():
            engine = Engine(folder, EngineOptions(**options | {"device": "cuda", "cuda_graphs": False}))
        with engine:
            yield engine


def load_full_adapter(engine, name):
    """Of zeros, on every matrix that can have one."""
    shapes = distinct_shapes(engine._backend.config)
    engine.load_adapter(name, lora_tensors(shapes, 1, torch.zeros), config={"r": 1, "lora_alpha": 1})


def serve_varied_requests(engine, adapter=None):
    """Batches of many sizes: decodes, long and short prefills, cache hits, scoring, and each way of sampling."""

    def ask(number, length):
        sampling = Sampling(max_tokens=3, ignore_eos=True, **_SAMPLINGS[number % 3])
        return Request([number + 1] * length, sampling, adapter=None if number % 2 else adapter)

    batches = [[ask(number, length)] for number, length in enumerate((1, 100, 9000))]
    batches += [[ask(number, 30) for number in range(count)] for count in (3, 17, 70, 200)]
    batches.append([Request([1] * 200, Sampling(max_tokens=0, top_logprobs=1), score_prompt=True)])
    for batch in batches:
        for completion in engine.generate(batch):
            assert completion.error is None, completion.error
