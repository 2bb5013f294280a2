"""A tower's weights: loads them, and replaces them in place, in the steps of `ModelWeights`.

An update that brings no tower leaves this one as it is. The preprocessor's settings always stay those of the start.
"""

import contextlib
import logging
import math
from collections.abc import Callable, Container, Mapping
from pathlib import Path

import attrs

from .._checkpoint.files import CheckpointError
from .._checkpoint.formats import Checkpoint
from .._checkpoint.named_tensors import TensorWeights
from .._checkpoint.values import check_values
from .._checkpoint.weight_source import WeightSource
from .._checkpoint.weights import SafetensorsWeights
from .._layers.device import Device
from .._layers.quantization import LinearMethod
from .._layers.recipes import Recipe
from .config import TowerConfig, VisionConfig
from .reading import find_mmproj, vision_section
from .recipes import tower_recipes
from .tower import ARITHMETIC_VERSION, VisionTower

_log = logging.getLogger(__name__)


@attrs.frozen
class StoredTower:
    source: WeightSource
    path: Path | None
    """Where it can be opened again: an mmproj file or a checkpoint's folder."""
    is_mmproj: bool = False


@attrs.frozen
class TowerUpdate:
    """A tower that has passed every check."""

    stored: StoredTower
    recipes: Mapping[str, Recipe]
    digests: str


class TowerWeights:
    def __init__(self, config: VisionConfig, stored: StoredTower, device: Device, arithmetic: str) -> None:
        """Takes no memory until `load`."""
        self._config, self._device = config, device
        self._arithmetic = f"{arithmetic} {device.kernels.vision.arithmetic_version} {ARITHMETIC_VERSION}"
        self._forms = {name: recipe.form for name, recipe in self._recipes(stored).items()}
        self._digests, self._path, self._is_mmproj = "", stored.path, stored.is_mmproj
        self.tower: VisionTower

    @property
    def size(self) -> int:
        """In bytes."""
        forms = self._forms.values()
        return int(sum(math.prod(form.shape) * LinearMethod(form.dtype).bits_per_weight for form in forms) / 8)

    @property
    def numerics(self) -> dict[str, str]:
        return {"vision.arithmetic": self._arithmetic, "vision.weights": self._digests} | self._config.numerics()

    def load(self, stored: StoredTower) -> None:
        weights = {name: recipe.make(stored.source, self._device) for name, recipe in self._recipes(stored).items()}
        self.tower, self._digests = VisionTower(self._config, weights, self._device), _digests_of(stored)

    def beside(
        self, checkpoint: Checkpoint, weights: WeightSource, path: Path, stack: contextlib.ExitStack
    ) -> StoredTower | None:
        """The tower of an update from files. `stack` closes its file."""
        if path.is_dir():
            stored = tower_in(weights, path)
            if stored and (vision := vision_section(checkpoint.config)).values:
                self._check_settings(TowerConfig.read(vision), vision.path)
            return stored
        try:
            found = None if self._config.mmproj_given else find_mmproj(checkpoint.config)
        except CheckpointError as error:
            _log.warning("The vision tower stays as it is: %s", error)
            return None
        if found is None or found.mmproj is None:
            return None
        self._check_settings(found.tower, found.mmproj)
        return _open_mmproj(found.mmproj, stack, memo=False)

    def check(self, stored: StoredTower, ordinary: Container[str] = ()) -> TowerUpdate:
        """The values of the `ordinary` tensors have been checked already."""
        recipes = self._recipes(stored)
        for name, recipe in recipes.items():
            if recipe.form != self._forms[name]:
                raise CheckpointError(
                    f"an update cannot change a format: {recipe.parts[0].name} would go into {recipe.form}, "
                    f"not {self._forms[name]}"
                )
        parts = (part for recipe in recipes.values() for part in recipe.parts if part.name not in ordinary)
        check_values(parts, stored.source, stored.source)
        return TowerUpdate(stored, recipes, _digests_of(stored))

    def write(self, update: TowerUpdate) -> None:
        for name, recipe in update.recipes.items():
            recipe.fill(self.tower.weights[name], update.stored.source, self._device)
        update.stored.source.finish([""])  # It has not changed since it was hashed.

    def adopt(self, update: TowerUpdate) -> None:
        self._digests, self._path, self._is_mmproj = update.digests, update.stored.path, update.stored.is_mmproj

    def reload(self, open_folder: Callable[[Path, contextlib.ExitStack], WeightSource]) -> None:
        """Write the adopted weights again, from their files."""
        if (path := self._path) is None:
            raise CheckpointError("the vision tower came as tensors")
        with contextlib.ExitStack() as stack:
            stored = (
                _open_mmproj(path, stack, memo=False) if self._is_mmproj else tower_in(open_folder(path, stack), path)
            )
            if stored is None or _digests_of(stored) != self._digests:
                raise CheckpointError(f"{path} holds another vision tower by now")
            self.write(TowerUpdate(stored, self._recipes(stored), self._digests))

    def _recipes(self, stored: StoredTower) -> dict[str, Recipe]:
        return tower_recipes(self._config.tower, stored.source, keep_codes=stored.is_mmproj)

    def _check_settings(self, theirs: TowerConfig, path: Path) -> None:
        for name, ours in attrs.asdict(self._config.tower).items():
            if getattr(theirs, name) != ours:
                raise CheckpointError(
                    f"{path}: an update cannot change the vision tower, but {name} is {getattr(theirs, name)} here, "
                    f"and {ours} in the tower that is loaded"
                )


def open_tower(
    config: VisionConfig, weights: WeightSource, path: Path | None, stack: contextlib.ExitStack
) -> StoredTower:
    """The tower that `read_vision` has found for these weights of a language model."""
    stored = _open_mmproj(config.mmproj, stack, memo=True) if config.mmproj else tower_in(weights, path)
    if stored is None:
        raise CheckpointError("the weights hold no vision tower")
    return stored


def tower_in(weights: WeightSource, path: Path | None) -> StoredTower | None:
    """The tower that is stored with these weights of a language model, if there is one."""
    source = weights.tower() if isinstance(weights, SafetensorsWeights | TensorWeights) else None
    return None if source is None else StoredTower(source, path)


def _open_mmproj(path: Path, stack: contextlib.ExitStack, *, memo: bool) -> StoredTower:
    from .._checkpoint.gguf.mmproj import Mmproj  # Importing `gguf` would slow other starts.

    source = stack.enter_context(contextlib.closing(Mmproj(path).open_weights(memo=memo)))
    return StoredTower(source, path, is_mmproj=True)


def _digests_of(stored: StoredTower) -> str:
    return " ".join(sorted(stored.source.finish([""])))
