"""Compiled kernels on disk, in a folder named by a digest of everything that their machine code depends on.

numba's own cache is not used, because it misses a change to a callee in another file. Each file ends with a checksum
and is renamed into place, so processes can share the cache and a damaged file is compiled again.
"""

import functools
import hashlib
import logging
import os
import sys
import tempfile
from pathlib import Path

import llvmlite
import numba
import platformdirs

from ..simd import target

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_log = logging.getLogger(__name__)


def cache_path(module: str, kernel: str) -> Path:
    """Where a kernel is cached. It may call into its own top-level package and into this library, so both count."""
    sources = [_source_digest(name.partition(".")[0]) for name in (module, __name__)]
    inputs = numba.__version__, llvmlite.__version__, target.TRIPLE, target.NAME, target.FEATURES, sources
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]
    return platformdirs.user_cache_path("samebits") / "kernels" / key / f"{module}.{kernel}.o"


def read_cached(path: Path) -> bytes | None:
    """The object code, or None if it is missing or damaged."""
    contents = path.read_bytes() if path.exists() else b""
    code, checksum = contents[:-_CHECKSUM_BYTES], contents[-_CHECKSUM_BYTES:]
    return code if checksum == hashlib.sha256(code).digest() else None


def write_cached(path: Path, code: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as partial:
            partial.write(code + hashlib.sha256(code).digest())
        Path(partial.name).replace(path)
    except OSError as error:
        _log.warning("the compiled kernel cannot be kept for later starts: %s", error)


@functools.cache
def _source_digest(name: str) -> str:
    """Covers the name and contents of every Python file of a package, at any depth, or the one file of a module."""
    module = sys.modules[name]
    if (file := getattr(module, "__file__", None)) is None:
        raise ValueError(f"a kernel's source must be in a file, but {name} has none")
    home = Path(file)
    folders = os.walk(home.parent, followlinks=True) if hasattr(module, "__path__") else ()
    sources = {home, *(Path(folder, each) for folder, _, files in folders for each in files if each.endswith(".py"))}
    digest = hashlib.sha256()
    for source in sorted(filter(Path.is_file, sources)):  # An editor's lock file may be a dangling link.
        digest.update(bytes(source.relative_to(home.parent)) + b"\0" + hashlib.sha256(source.read_bytes()).digest())
    return digest.hexdigest()
