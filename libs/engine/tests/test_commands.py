"""The queue of the engine's thread."""

import gc
import threading

from samebits_engine._scheduler.commands import CommandQueue


def ends(work):
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    thread.join(20)
    return not thread.is_alive()


def test_a_timeout_that_runs_out_at_once_still_ends_the_wait():
    commands, taken = CommandQueue(), set()

    def work():
        for _ in range(30_000):  # With `SimpleQueue`, one round in a few thousand hangs.
            commands.put(print)
            taken.add((len(commands.take_all(0)), len(commands.take_all(1e-9))))

    assert ends(work)
    assert taken == {(1, 0)}


def test_commands_from_many_threads_each_wake_it_and_keep_their_order():
    commands, taken = CommandQueue(), []

    def send(sender):
        for index in range(2000):
            commands.put((sender, index))

    def work():
        for sender in range(4):
            threading.Thread(target=send, args=[sender]).start()
        while len(taken) < 8000:
            taken.extend(commands.take_all(None))

    assert ends(work)
    assert sorted(taken, key=lambda each: each[0]) == [(sender, index) for sender in range(4) for index in range(2000)]


def test_a_finaliser_may_put_a_command_while_its_thread_is_in_the_queue():
    commands, taken, thresholds = CommandQueue(), [], gc.get_threshold()

    def work():
        while len(taken) < 200:
            taken.extend([[each] for each in commands.take_all(1e-6)] or [[]])

    def collected(phase, _):
        commands.put(phase)

    gc.callbacks.append(collected)
    gc.set_threshold(1)
    try:
        assert ends(work)
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(collected)
    assert ["start"] in taken
