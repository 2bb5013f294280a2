"""Engines whose ranks are threads that talk over gloo, which start much sooner than processes."""

import contextlib
import functools
import threading

from samebits_engine import Engine, EngineOptions, RankError
from samebits_engine._distributed import follower as following
from samebits_engine._distributed.rendezvous import Rendezvous
from samebits_engine._distributed.worker_group import WorkerGroup


@contextlib.contextmanager
def thread_ranks(tmp_path, monkeypatch, defaults):
    """Applies to every engine meanwhile, and gives a function that starts one.

    With `others`, the ranks above 0 load that checkpoint instead.
    """
    threads = []

    def follow(file, rank, size, folder):
        with contextlib.suppress(RankError):
            following.follow(Rendezvous.at_file(file, rank, size), folder)

    def start_threads(workers, folder, size, others=None):
        file = str(tmp_path / f"ranks{len(threads)}")
        for rank in range(1, size):
            threads.append(threading.Thread(target=follow, args=(file, rank, size, others or folder), daemon=True))
            threads[-1].start()
        return Rendezvous.at_file(file, 0, size)

    def start(folder, others=None, **options):
        monkeypatch.setattr(WorkerGroup, "_start_children", functools.partialmethod(start_threads, others=others))
        return Engine(folder, EngineOptions(**defaults | options))

    monkeypatch.setattr(WorkerGroup, "_start_children", start_threads)
    monkeypatch.setattr(following, "_leave_signals_to_the_leader", lambda: None)
    yield start
    for thread in threads:
        thread.join(30)
        assert not thread.is_alive()
