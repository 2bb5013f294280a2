"""Opens the storage backend that a URL names. No message quotes a URL that may hold a credential."""

import os
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

from .folder import FolderStore
from .store import Store, StoreError

_DEFAULT_SIZE = 16 * 2**30
_SERVERS = ("redis", "rediss", "valkey", "valkeys")
_MISTYPED_URL = re.compile(r"[^/]*:.*@|(redis|valkey)s?(:|//)", re.IGNORECASE)


def open_store(url: str | os.PathLike[str], size: int | None = None) -> Store:
    """Open a folder, a `file://` URL or a Redis or Valkey URL.

    `size` caps the bytes of its blocks. The default is 16 GiB for a folder, and for a server its own `maxmemory`.
    Raises `ValueError` for a URL or a folder that cannot be used. A server is not contacted yet.
    """
    if size is not None and size < 1:
        raise ValueError(f"the store's size must be positive, not {size}")
    location = os.fspath(url)
    scheme, separator, rest = location.partition("://")
    if not separator:
        if _MISTYPED_URL.match(location):  # Taken for a folder's name, it would put its password in the log.
            raise ValueError("the store looks like a URL that lacks its ://; if it is a folder, begin it with ./")
        return _folder(location, size)
    if scheme.lower() == "file":
        path = rest.removeprefix("localhost")
        if not path.startswith("/"):
            raise ValueError("a file URL names an absolute path, as in file:///var/cache/samebits")
        return _folder(unquote(path), size)
    if scheme.lower() not in _SERVERS:
        raise ValueError(f"a store is a folder, or a URL with one of the schemes file, {', '.join(_SERVERS)}")
    return _server(f"{scheme.lower()}://{rest}", size)


def _folder(path: str, size: int | None) -> Store:
    if not path:
        raise ValueError("the store's name is empty")
    try:
        return FolderStore(Path(path).expanduser().absolute(), size or _DEFAULT_SIZE)
    except (StoreError, RuntimeError) as error:  # The latter is for the home of an unknown user.
        raise ValueError(f"the folder {path} cannot be a store: {error}") from None


def _server(url: str, size: int | None) -> Store:
    from .redis import ValkeyStore  # The client takes a tenth of a second to import.

    try:
        parts = urlsplit(url)
        if parts.hostname and "@" not in parts.path + parts.query + parts.fragment:
            return ValkeyStore(url, f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}", size)
    except ValueError:
        pass
    raise ValueError("the store's URL is not like redis://[user:password@]host[:port][/db]; percent-encode a password")
