"""The SHA-256 of a shard, remembered for as long as the file stays the same one, unchanged."""

import hashlib
import logging
from pathlib import Path

import platformdirs

_log = logging.getLogger(__name__)


def shard_digest(shard: Path) -> str:
    status = shard.stat()
    identity = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    note = platformdirs.user_cache_path("samebits") / "digests" / "-".join(map(str, identity))
    # A note that is still being written, or was cut short, is not of a digest's length.
    if note.exists() and len(remembered := note.read_text()) == 2 * hashlib.sha256().digest_size:
        return remembered
    with shard.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    try:
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(digest)
    except OSError as error:
        _log.warning("the digest of %s cannot be kept for later starts: %s", shard.name, error)
    return digest
