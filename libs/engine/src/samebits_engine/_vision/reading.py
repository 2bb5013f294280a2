"""Finds a checkpoint's vision tower, and checks it from settings and headers alone.

A tower that the user named must fit. Any other is optional: if it cannot be served, the log says why, and the model
serves text.
"""

import contextlib
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from .._api.validators import instance, integer, naturals
from .._checkpoint import gguf_names
from .._checkpoint.files import CheckpointError, read_json
from .._checkpoint.formats import Checkpoint
from .._checkpoint.hf_config import HfConfig
from .._checkpoint.weights import SafetensorsWeights
from .config import Preprocessing, TowerConfig, VisionConfig
from .recipes import tower_recipes

if TYPE_CHECKING:
    from .._checkpoint.gguf.mmproj import Mmproj

_log = logging.getLogger(__name__)

_FAMILIES = "qwen3_5", "qwen4"
_IMAGE_TOKEN, _MROPE_SECTION = 248056, [11, 11, 10]  # The defaults of `transformers`.


def may_have_tower(model: HfConfig) -> bool:
    return str(model.values.get("model_type")).startswith(_FAMILIES)


def read_vision(checkpoint: Checkpoint, mmproj: Path | None) -> VisionConfig | None:
    """Raises `CheckpointError` only for an `mmproj` that was given."""
    model = checkpoint.config
    if mmproj is not None:
        return _from_mmproj(model, mmproj.expanduser().absolute(), given=True)
    if not may_have_tower(model):
        return None
    try:
        return find_mmproj(model) if _is_gguf(model) else _from_folder(checkpoint)
    except CheckpointError as error:
        _log.warning("Images will be refused, because the vision tower cannot be served: %s", error)
        return None


def check_mmproj(model: HfConfig, file: "Mmproj") -> TowerConfig:
    """Raises `CheckpointError` unless it fits the model."""
    tower_recipes(tower := _read_tower(model, file.tower), file, keep_codes=True)
    return tower


def _read_tower(model: HfConfig, vision: HfConfig) -> TowerConfig:
    """`vision` has the settings of a tower that is to serve this model."""
    tower, hidden = TowerConfig.read(vision), model.section("text_config").size("hidden_size")
    if tower.out_hidden_size != hidden:
        raise vision.error(
            f"the vision tower is for a model with a hidden size of {tower.out_hidden_size}, but this one has {hidden}"
        )
    return tower


def vision_section(model: HfConfig) -> HfConfig:
    """Empty in a config that has none."""
    return HfConfig(model.path, model.get("vision_config", instance(dict), {}))


def find_mmproj(model: HfConfig) -> VisionConfig | None:
    """The best of those beside a GGUF model that fit it. If there are some and none fits, raises the first's fault."""
    path, faults = model.path.absolute(), []
    root = gguf_names.folder_of_repository(path)
    for name in gguf_names.projectors_for(path.relative_to(root).as_posix(), gguf_names.files_in(root)):
        try:
            return _from_mmproj(model, root / name, given=False)
        except CheckpointError as fault:
            faults.append(fault)
    if faults:
        raise faults[0]
    _log.info("There is no mmproj file beside %s, so the model takes no images", path.name)
    return None


def _is_gguf(model: HfConfig) -> bool:
    return model.path.name != "config.json"


def _from_mmproj(model: HfConfig, path: Path, *, given: bool) -> VisionConfig:
    from .._checkpoint.gguf.mmproj import Mmproj, read_image_settings  # Importing `gguf` would slow other starts.

    if not may_have_tower(model):
        raise CheckpointError(f"{path} cannot be used: only models of the Qwen3.5 and Qwen4 families take images")
    tower = check_mmproj(model, file := Mmproj(path))
    text = read_image_settings(model) if _is_gguf(model) else model
    return _config(text, tower, file.preprocessor, mmproj=path, given=given)


def _from_folder(checkpoint: Checkpoint) -> VisionConfig | None:
    model = checkpoint.config
    if not (vision := vision_section(model)).values:
        return None
    try:
        weights = checkpoint.open_weights()
    except CheckpointError:
        return None  # The language model cannot be loaded either, and its loader will say why.
    with contextlib.closing(weights):
        source = weights.tower() if isinstance(weights, SafetensorsWeights) else None
        if source is None:
            raise model.error("it has a vision_config, but the weights hold no tower")
        tower_recipes(tower := _read_tower(model, vision), source, keep_codes=False)
    return _config(model, tower, _preprocessor(model.path.parent))


def _preprocessor(folder: Path) -> HfConfig:
    """As in `transformers`, settings that are nested in the processor's file come first."""
    nested, own = folder / "processor_config.json", folder / "preprocessor_config.json"
    if nested.exists() and (values := HfConfig(nested, read_json(nested)).get("image_processor", instance(dict), {})):
        return HfConfig(nested, values)
    return HfConfig(own, read_json(own) if own.exists() else {})


def _config(
    model: HfConfig, tower: TowerConfig, preprocessor: HfConfig, *, mmproj: Path | None = None, given: bool = False
) -> VisionConfig:
    text = model.section("text_config")
    rope = text.section("rope_parameters").section("rope_scaling")
    if len(section := tuple(rope.get("mrope_section", naturals, _MROPE_SECTION))) != 3:
        raise rope.error(f"mrope_section must have 3 numbers, not {list(section)}")
    return VisionConfig(
        tower=tower,
        preprocessing=Preprocessing.read(preprocessor, tower),
        image_token=model.get("image_token_id", integer(0, text.size("vocab_size") - 1), _IMAGE_TOKEN),
        mrope_section=(section[0], section[1], section[2]),
        mmproj=mmproj,
        mmproj_given=given,
    )
