"""The Redis and Valkey backend, for one server or a cluster.

It connects at the first call and again after any failure, so the server may start late, restart or change its
topology. Each command names one key, as a cluster requires. The server handles capacity and eviction.
"""

import threading
from collections.abc import Iterable, Sequence
from typing import Any

import valkey
from valkey.exceptions import OutOfMemoryError, ValkeyClusterException, ValkeyError

from .store import StoreError, StoreFullError

_TIMEOUTS: dict[str, Any] = {"socket_timeout": 30, "socket_connect_timeout": 30}
"""These only unblock a worker thread. The I/O queue's own deadlines are shorter."""


class ValkeyStore:
    usage: tuple[int, int] | None = None

    def __init__(self, url: str, name: str) -> None:
        self.name = name
        self._url = url
        self._server: Any = valkey.Valkey.from_url(url, **_TIMEOUTS)
        self._client: Any = None
        self._lock = threading.Lock()

    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        return [bool(count) for count in self._run(("EXISTS", _name(key)) for key in keys)]

    def touch(self, keys: Sequence[bytes]) -> list[bool]:
        return [bool(count) for count in self._run(("TOUCH", _name(key)) for key in keys)]

    def read(self, keys: Sequence[bytes], buffers: Sequence[memoryview]) -> list[int | None]:
        values = self._run(("GET", _name(key)) for key in keys)
        for value, buffer in zip(values, buffers, strict=True):
            if value is not None:
                buffer[: len(value)] = value[: len(buffer)]
        return [None if value is None else len(value) for value in values]

    def write(self, keys: Sequence[bytes], values: Sequence[memoryview]) -> None:
        self._run(("SET", _name(key), value) for key, value in zip(keys, values, strict=True))

    def delete(self, keys: Sequence[bytes]) -> None:
        self._run(("DEL", _name(key)) for key in keys)

    def close(self) -> None:
        self._disconnect()
        self._server.close()

    def _run(self, commands: Iterable[tuple[Any, ...]]) -> list[Any]:
        try:
            pipeline = self._connect().pipeline(transaction=False)
            for command in commands:
                pipeline.execute_command(*command)
            # The client would quote a failed command in its error, value and all.
            replies: list[Any] = pipeline.execute(raise_on_error=False)
            for reply in replies:
                if isinstance(reply, Exception):
                    raise reply
        except OutOfMemoryError as error:
            raise StoreFullError(str(error)) from None
        except (ValkeyError, ValkeyClusterException, OSError) as error:
            self._disconnect()
            raise StoreError(str(error)) from None
        return replies

    def _connect(self) -> Any:
        with self._lock:
            if self._client is None:
                clustered = self._server.info("cluster").get("cluster_enabled")
                cluster: Any = valkey.ValkeyCluster
                self._client = cluster.from_url(self._url, **_TIMEOUTS) if clustered else self._server
            return self._client

    def _disconnect(self) -> None:
        client, self._client = self._client, None
        if client not in (None, self._server):
            client.disconnect_connection_pools()


def _name(key: bytes) -> str:
    return f"samebits:{key.hex()}"
