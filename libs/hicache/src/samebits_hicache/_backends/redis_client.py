"""The connection to one Redis or Valkey server, or to a cluster.

It connects at the first call and again after any failure, so the server may start late, restart or change its
topology. Each command names one key, as a cluster requires. Every failure is a `StoreError` that quotes no value.
"""

import contextlib
import functools
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import valkey
from valkey.connection import PythonRespSerializer
from valkey.exceptions import OutOfMemoryError, ResponseError, ValkeyClusterException, ValkeyError

from .store import StoreError, StoreFullError

Command = tuple[Any, ...]

_TIMEOUTS: dict[str, Any] = {"socket_timeout": 30, "socket_connect_timeout": 30}
"""These only unblock a worker thread. The I/O queue's own deadlines are shorter."""
_PACKER = PythonRespSerializer(6000, valkey.ConnectionPool().get_encoder().encode)
"""Sends a value from its own buffer. libvalkey's packer, the default, would copy it while holding the GIL."""
_DEFAULT_LONGEST_STRING = 512 * 2**20
_COMMAND_BYTES = 2**16
"""Room in the server's query buffer for what surrounds a value."""
_WRONG_TYPE = "WRONGTYPE"


class Client:
    def __init__(self, url: str) -> None:
        self._url = url
        self._server: Any = valkey.Valkey.from_url(url, command_packer=_PACKER, **_TIMEOUTS)
        self._client: Any = None
        self._lock = threading.Lock()

    def run(self, commands: Iterable[Command], *, wrong_type: object = None) -> list[Any]:
        """The replies. If `wrong_type` is given, it stands for the reply to a command on a key of another type."""
        with self._connected() as client:
            pipeline = client.pipeline(transaction=False)
            for command in commands:
                pipeline.execute_command(*command)
            # The client would quote a failed command in its error, value and all.
            replies: list[Any] = pipeline.execute(raise_on_error=False)
            for index, reply in enumerate(replies):
                if isinstance(reply, Exception):
                    if wrong_type is None or not str(reply).startswith(_WRONG_TYPE):
                        raise reply
                    replies[index] = wrong_type
        return replies

    def keys(self, count: int) -> Iterator[bytes]:
        """Every key of the database, fetched `count` at a time."""
        with self._connected() as client:
            yield from client.scan_iter(count=count)

    def members(self, sorted_set: str, count: int) -> Iterator[bytes]:
        with self._connected() as client:
            yield from (member for member, _ in client.zscan_iter(sorted_set, count=count))

    def memory(self) -> list[dict[str, Any]]:
        """The memory section of INFO, for each primary."""
        with self._connected() as client:
            if client is self._server:
                return [client.info("memory")]
            return [client.info("memory", target_nodes=node) for node in client.get_primaries()]

    def longest_string(self) -> int:
        """The most bytes that SET takes. A server that refuses CONFIG, as hosted ones do, should have the default."""
        with self._connected():
            try:
                (bulk,) = self._server.config_get("proto-max-bulk-len").values()
                (query,) = self._server.config_get("client-query-buffer-limit").values()
            except (ResponseError, ValueError):
                return _DEFAULT_LONGEST_STRING
        return min(int(bulk), int(query) - _COMMAND_BYTES)

    def close(self) -> None:
        self._disconnect()
        self._server.close()

    @contextlib.contextmanager
    def _connected(self) -> Iterator[Any]:
        try:
            yield self._connect()
        except OutOfMemoryError as error:
            raise StoreFullError(f"{error} Raise maxmemory, or set maxmemory-policy to allkeys-lru") from None
        except (ValkeyError, ValkeyClusterException, OSError) as error:
            self._disconnect()
            raise StoreError(str(error).partition(", with args beginning with")[0]) from None

    def _connect(self) -> Any:
        with self._lock:
            if self._client is None:
                clustered = self._server.info("cluster").get("cluster_enabled")
                self._client = _cluster(self._url) if clustered else self._server
            return self._client

    def _disconnect(self) -> None:
        client, self._client = self._client, None
        if client not in (None, self._server):
            client.disconnect_connection_pools()


class _NodePool(valkey.ConnectionPool):
    """libvalkey's reader keeps a buffer as large as its largest reply, which is a whole snapshot.

    A single server has only a few connections, whose buffers are worth keeping. A cluster has a few for every node.
    """

    def release(self, connection: Any) -> None:
        parser = connection._parser
        if (reader := getattr(parser, "_reader", None)) is not None and not reader.has_data():
            parser.on_connect(connection)  # This only gives it a new reader.
        super().release(connection)


def _cluster(url: str) -> Any:
    """The cluster's client drops a `command_packer` argument, so its pools are given one."""
    cluster: Any = valkey.ValkeyCluster
    pool = functools.partial(_NodePool, command_packer=_PACKER)
    return cluster.from_url(url, connection_pool_class=pool, **_TIMEOUTS)
