"""One rank's weights: loads them, and replaces them in place.

An update takes no second copy of the model, and leaves every weight at its address. It has three steps, so that all
ranks can take each one together:

1. `check` reads everything and writes nothing. Whatever can be refused is refused here.
2. `write` overwrites the weights. It fails only if the source changes or breaks meanwhile.
3. `adopt` names them. After a failed `write`, `restore` reads the old ones from their files instead.
"""

import contextlib
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from .._backend import fingerprint_of
from .._checkpoint import quantize_on_load
from .._checkpoint.files import CheckpointError
from .._checkpoint.formats import Checkpoint, read_checkpoint
from .._checkpoint.named_tensors import NamedTensors, TensorWeights
from .._checkpoint.values import check_values
from .._checkpoint.weight_source import NGRAM_TABLE, WeightSource
from .._layers.device import Device
from .._layers.loader import Loader
from .._layers.quantization import choose_methods
from .._layers.recipes import Form, Mapped, Recipe
from .._layers.shard import Shard
from .._models.fingerprint import config_numerics
from .._models.registry import model_config
from .._models.transformer import Transformer, is_tied, min_weight_bytes
from .._vision.config import VisionConfig
from .._vision.tower import VisionTower
from .._vision.weights import StoredTower, TowerUpdate, TowerWeights, open_tower, tower_in

_INTEGER_CODES_VERSION = 1
"""Raised whenever the bits of a product with quantised integer codes change. Other models keep their fingerprints."""


class WeightsLostError(RuntimeError):
    """An update has failed halfway, and the old weights cannot be read again."""


@attrs.frozen
class _Version:
    """Weights that are or were in memory."""

    numerics: Mapping[str, str]
    path: Path | None
    """None if they came as tensors."""


@attrs.frozen
class Update:
    """Weights that have passed every check."""

    version: _Version
    source: WeightSource
    recipes: Sequence[Recipe]
    has_mtp: bool
    tower: TowerUpdate | None = None


class ModelWeights:
    def __init__(
        self,
        checkpoint: Checkpoint,
        shard: Shard,
        device: Device,
        arithmetic: str,
        quantize: str | None,
        *,
        own_int8: bool,
        vision: VisionConfig | None = None,
    ) -> None:
        """With `own_int8`, the kernels quantise as they pack. The tower of `vision` is held whole, as it is stored."""
        self._settings, self._config = checkpoint.config, model_config(checkpoint.config)
        self._shard, self._device, self._arithmetic = shard, device, arithmetic
        self._own_int8, self._scheme = own_int8, None if own_int8 else quantize
        self._held: list[tuple[Form, Any]] = []
        self._vision = vision
        self._tower: TowerWeights | None = None

    def load(self, stored: WeightSource, path: Path | None, check_room: Callable[[int], None]) -> Transformer:
        """Called once. `path` is where `stored` can be opened again."""

        def hold(recipe: Recipe) -> Any:
            self._held.append((recipe.form, weight := recipe.make(load.source, self._device)))
            return weight

        load, path = self._loader(stored, hold), path and _pinned(path)
        size = min_weight_bytes(self._config, load.source, load.method_for, self._shard)
        with contextlib.ExitStack() as stack:
            tower = open_tower(self._vision, stored, path, stack) if self._vision else None
            if self._vision and tower:
                self._tower = TowerWeights(self._vision, tower, self._device, self._arithmetic)
            check_room(size + (self._tower.size if self._tower else 0))
            model = Transformer(self._config, load)
            if self._tower and tower:
                self._tower.load(tower)
        self._tied = model.tied
        self._version = self._mtp_version = self._version_of(load.source, model.skipped_tensors(), path)
        return model

    @property
    def numerics(self) -> Mapping[str, str]:
        return self._version.numerics

    @property
    def tower(self) -> VisionTower | None:
        return self._tower.tower if self._tower else None

    @property
    def vision_numerics(self) -> Mapping[str, str]:
        """All that images add to `numerics`. It is empty without a tower."""
        return self._tower.numerics if self._tower else {}

    @property
    def kept_mtp(self) -> str:
        """The fingerprint of the weights that the MTP module came with, unless those are the present ones."""
        kept = self._shard.mtp and self._mtp_version.numerics != self.numerics
        return fingerprint_of(self._mtp_version.numerics) if kept else ""

    def update(self, weights: Path | Mapping[str, Any]) -> None:
        """All steps, for a single rank. Raises `CheckpointError` if nothing has changed, or `WeightsLostError`."""
        with contextlib.ExitStack() as stack:
            with refusing():
                if isinstance(weights, Path):
                    update = self.check_files(weights, stack)
                else:
                    tensors = NamedTensors(weights, tied=self._config.tie_word_embeddings, tower=bool(self._tower))
                    source = TensorWeights(tensors.manifest, tensors.read, tensors.confirm)
                    update = self.check(source, None, tensors.manifest.ordinary)
            try:
                self.write(update)
            except Exception as error:
                self.restore(update, str(error))
                raise CheckpointError(f"{error}. The old weights have been restored") from error
        self.adopt(update)

    def check_files(self, path: Path, stack: contextlib.ExitStack) -> Update:
        """`stack` closes the files."""
        path = _pinned(path)
        checkpoint, stored = self._open(path, stack)
        tower = self._tower.beside(checkpoint, stored, path, stack) if self._tower else None
        return self._check(stored, tower, path, ())

    def check(self, stored: WeightSource, path: Path | None, ordinary: Container[str] = ()) -> Update:
        """The values of the `ordinary` tensors have been checked already."""
        return self._check(stored, tower_in(stored, path) if self._tower else None, path, ordinary)

    def _check(
        self, stored: WeightSource, tower: StoredTower | None, path: Path | None, ordinary: Container[str]
    ) -> Update:
        keeps_tables = path is None and not any(name.endswith(NGRAM_TABLE) for name in stored.sizes)
        source, recipes, model = self._plan(stored, keeps_tables=keeps_tables)
        check_values((part for each in recipes for part in each.parts if part.name not in ordinary), stored, source)
        for table in (each for each in recipes if path and isinstance(each, Mapped)):
            table.make(source, self._device)  # Mapping a file takes no time, and may be refused.
        checked = self._tower.check(tower, ordinary) if self._tower and tower else None
        version = self._version_of(source, model.skipped_tensors(), path)
        if keeps_tables and self._config.ngrams:  # They are named by the weights that they came with.
            origin = self.numerics.get("kept_ngram_tables", self.numerics["weights"])
            version = attrs.evolve(version, numerics={**version.numerics, "kept_ngram_tables": origin})
        return Update(version, source, recipes, _has_mtp(stored), checked)

    def write(self, update: Update) -> None:
        """The MTP module's weights come last, so without recipes they stay as they are."""
        for recipe, (_, weight) in zip(update.recipes, self._held, strict=False):
            recipe.fill(weight, update.source, self._device)
        update.source.finish([""])  # It has not changed since it was hashed.
        if self._tower and update.tower:
            self._tower.write(update.tower)

    def adopt(self, update: Update) -> None:
        self._version = update.version
        if update.has_mtp:
            self._mtp_version = update.version
        if self._tower and update.tower:
            self._tower.adopt(update.tower)

    def restore(self, failed: Update, cause: str) -> None:
        """Undo a `write`, whether it ended or not. Raises `WeightsLostError`."""
        versions = [self._mtp_version, self._version] if failed.has_mtp and self.kept_mtp else [self._version]
        try:
            for version in versions:
                self._reload(version)
            if self._tower and failed.tower:
                self._tower.reload(lambda path, stack: self._open(path, stack)[1])
        except Exception as error:
            raise WeightsLostError(
                f"an update failed halfway ({cause}), and the old weights are lost: {error}"
            ) from error

    def _reload(self, version: _Version) -> None:
        if version.path is None:
            raise CheckpointError("they came as tensors")
        with contextlib.ExitStack() as stack:
            source, recipes, _ = self._plan(self._open(version.path, stack)[1])
            if self._version_of(source, [""], version.path).numerics != version.numerics:
                raise CheckpointError(f"{version.path} holds other weights by now")
            self.write(Update(version, source, recipes, _has_mtp(source)))

    def _open(self, path: Path, stack: contextlib.ExitStack) -> tuple[Checkpoint, WeightSource]:
        """Digests are not remembered: a trainer writes thousands of checkpoints, and each is read once."""
        checkpoint = read_checkpoint(path, fallback=self._settings)
        ours, theirs = config_numerics(self._config), config_numerics(model_config(checkpoint.config))
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name):
                raise checkpoint.config.error(
                    f"an update cannot change the model, but {name} is {theirs.get(name, 'absent')} here, "
                    f"and {ours.get(name, 'absent')} in the model that is loaded"
                )
        return checkpoint, stack.enter_context(contextlib.closing(checkpoint.open_weights(memo=False)))

    def _plan(
        self, stored: WeightSource, *, keeps_tables: bool = False
    ) -> tuple[WeightSource, list[Recipe], Transformer]:
        """Build the model once more, around the weights in memory, to learn how `stored` would fill each of them."""
        recipes: list[Recipe] = []

        def hold(recipe: Recipe) -> Any:
            name, (form, weight) = recipe.parts[0].name, self._held[len(recipes)]
            if keeps_tables and isinstance(recipe, Mapped):
                recipes.append(attrs.evolve(recipe, parts=[]))
                return weight
            for part in recipe.parts:
                load.source.check(part)
            if recipe.form != form:
                raise CheckpointError(
                    f"an update cannot change a format: {name} would go into {recipe.form}, not {form}"
                )
            recipes.append(recipe)
            return weight

        load = self._loader(stored, hold)
        if self._tied and not is_tied(self._config, load.source):
            raise CheckpointError(
                "the LM head differs from the embedding, but the loaded model has one matrix for both"
            )
        return load.source, recipes, Transformer(self._config, load, tied=self._tied, skip_mtp=not _has_mtp(stored))

    def _loader(self, stored: WeightSource, hold: Callable[[Recipe], Any]) -> Loader:
        source = quantize_on_load.QuantizeOnLoad(stored, self._scheme) if self._scheme else stored
        return Loader(
            source=source,
            method_for=choose_methods(source, int8=self._own_int8),
            device=self._device,
            shard=self._shard,
            hidden_size=self._config.hidden_size,
            norm=self._config.norm,
            hold=hold,
        )

    def _version_of(self, source: WeightSource, skipped: Sequence[str], path: Path | None) -> _Version:
        numerics = {"arithmetic": self._arithmetic, "weights": " ".join(sorted(source.finish(skipped)))}
        if self._scheme:
            numerics["quantize"] = f"{self._scheme} {quantize_on_load.ARITHMETIC_VERSION}"
        if any(form and not form.fp8 for form in map(source.format_of, source.sizes)):  # FP8 has bfloat16's bits.
            numerics["integer_codes"] = str(_INTEGER_CODES_VERSION)
        return _Version(numerics | config_numerics(self._config), path)


def _pinned(path: Path) -> Path:
    """A link such as `latest` may move on between two files, or before a restore. GGUF's parts need their names."""
    return path.resolve() if path.is_dir() else path.absolute()


def _has_mtp(source: WeightSource) -> bool:
    return any(name.startswith("mtp.") for name in source.sizes)


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    """Before the first write, any failure leaves the weights as they are, and so is a `CheckpointError`."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(f"the new weights cannot be read: {type(error).__name__}: {error}") from error
