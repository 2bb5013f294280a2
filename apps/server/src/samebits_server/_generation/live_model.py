"""The weights and adapters that a server holds, under the names that its clients use for them.

A request's `model` chooses an adapter. Any other name is served by the base model, except that of an adapter that was
unloaded: a trainer that still asks for it must not get samples of another policy.

Paths are those of this machine. Nothing is ever downloaded. The methods that load are slow, and only one may run at a
time; the others are quick, and safe beside them.
"""

import contextlib
import itertools
import logging
from collections import OrderedDict
from pathlib import Path

from samebits_engine import Engine

from .._errors import NO_ADAPTER, ApiError
from .._limits import NAME_CHARACTERS, check_limit

_log = logging.getLogger("samebits")

_KEPT_VERSIONS = 2_048


class LiveModel:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._ever_loaded: set[str] = set()
        self._versions = OrderedDict[str, str]()
        """What a trainer has called the base weights of each fingerprint."""
        self.set_version(engine.fingerprint)

    def adapter_for(self, model: object, base_names: tuple[str, ...]) -> str | None:
        """The adapter that a request's `model` names, or None for the base model. As in vLLM, adapters come first."""
        if not isinstance(model, str):
            return None
        known = model in self._ever_loaded  # Read first, so that an adapter that is being loaded never seems unloaded.
        if model in self._engine.adapters:
            return model
        if known and model not in base_names:
            raise ApiError(f"the adapter {model!r} was unloaded", status=404, param="model", code=NO_ADAPTER)
        return None

    def version_of(self, fingerprint: str | None) -> str | None:
        """Weights that were given no version go by their fingerprint."""
        return fingerprint and self._versions.get(fingerprint, fingerprint)

    def set_version(self, version: str) -> None:
        kinds = (False,) if self._engine.vision is None else (True, False)
        for adapter, images in itertools.product((*self._engine.adapters, None), kinds):
            fingerprint = self._engine.fingerprint_for(adapter, images=images)
            self._versions[fingerprint] = version
            self._versions.move_to_end(fingerprint)
        while len(self._versions) > _KEPT_VERSIONS:
            self._versions.popitem(last=False)

    def update_weights(self, path: str, version: str | None = None) -> str:
        fingerprint = self._engine.update_weights(_local(path))
        self.set_version(fingerprint if version is None else version)
        _log.info("Serving the weights of %a: fingerprint %s", path, fingerprint)
        return fingerprint

    def load_adapter(self, name: str, path: str, *, replace: bool = False) -> str:
        check_limit("the length of an adapter's name", len(name), NAME_CHARACTERS)
        if name in self._engine.adapters and not replace:
            raise ApiError(f"an adapter named {name!r} is loaded already; set load_inplace to replace it")
        fingerprint = self._engine.load_adapter(name, _local(path), replace=replace)
        self._ever_loaded.add(name)
        base = self._engine.fingerprint
        self.set_version(self._versions.get(base, base))
        _log.info("Serving the adapter %a from %a: fingerprint %s", name, path, fingerprint)
        return fingerprint

    def unload_adapter(self, name: str) -> None:
        self._engine.unload_adapter(name)
        _log.info("Unloaded the adapter %a", name)


def _local(path: str) -> Path:
    """A pipe or a device is refused too, since reading one may never end."""
    with contextlib.suppress(OSError):
        if (local := Path(path)).is_dir() or local.is_file():
            return local
    raise ApiError(f"there is no folder or file on the server at {path!r}; hub names and URLs are not fetched")
