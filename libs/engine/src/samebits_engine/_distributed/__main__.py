"""The process of a rank that the leader started on this machine. Its arguments are FILE RANK SIZE FOLDER."""

import os
import sys
import threading
from pathlib import Path

from .follower import follow
from .messages import RankError
from .rendezvous import Rendezvous


def _end_with_leader() -> None:
    """The leader holds the other end of the standard input, and never writes to it."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_leader, daemon=True).start()
    file, rank, size, checkpoint = sys.argv[1:]
    try:
        follow(Rendezvous.at_file(file, int(rank), int(size)), Path(checkpoint))
    except RankError:
        sys.exit(1)  # The leader reports the cause.
