"""What an engine serves at one moment: its base weights, and its adapters by name. Any thread may read it."""

import reprlib
from collections.abc import Mapping

import attrs

from .._api.errors import RequestError, UnknownAdapterError
from .._api.options import MOST_ADAPTERS
from .._api.requests import Request
from .._backend import Adapter, BackendInfo


@attrs.frozen
class Served:
    info: BackendInfo
    adapters: Mapping[str, Adapter] = attrs.field(factory=dict)

    @property
    def fingerprints(self) -> dict[str, str]:
        """Of each adapter with the base weights."""
        return {name: self.info.fingerprint_with(adapter) for name, adapter in self.adapters.items()}

    @property
    def state_formats(self) -> frozenset[str]:
        """Those of the state that a new request could reuse."""
        return frozenset(map(self.info.state_format_with, [None, *self.adapters.values()]))

    def adapter(self, name: str) -> Adapter:
        if name not in self.adapters:
            raise UnknownAdapterError(name)
        return self.adapters[name]

    def adapter_for(self, request: Request) -> Adapter | None:
        """Raises `RequestError` unless it is loaded and can serve the request."""
        adapter = None if request.adapter is None else self.adapter(request.adapter)
        if adapter is not None and adapter.changes_tower and request.images:
            raise RequestError(
                "adapter takes no images, since it also changes the vision tower, to which no adapter is applied: "
                "merge it into the model"
            )
        return adapter

    def check_name(self, name: str, *, replace: bool) -> None:
        """Raises `ValueError` if no adapter can be loaded under this name."""
        if not isinstance(name, str) or not name:
            raise ValueError(f"an adapter's name must be a string that is not empty, not {reprlib.repr(name)}")
        if name in self.adapters and not replace:
            raise ValueError(f"an adapter named {reprlib.repr(name)} is loaded already: unload or replace it")
        if name not in self.adapters and len(self.adapters) >= MOST_ADAPTERS:
            raise ValueError(f"{MOST_ADAPTERS} adapters are loaded, which is the limit: unload one first")

    def with_adapter(self, name: str, adapter: Adapter) -> "Served":
        """An adapter that is loaded under another name is not held twice."""
        held = {(each.digest, each.changes_tower): each for each in self.adapters.values()}
        return Served(self.info, {**self.adapters, name: held.get((adapter.digest, adapter.changes_tower), adapter)})

    def without_adapter(self, name: str) -> "Served":
        self.adapter(name)
        return Served(self.info, {other: adapter for other, adapter in self.adapters.items() if other != name})
