import numpy as np

from samebits_engine._runner.cpu.transfer import Transfers

SIZE = 2 << 20


def address(buffer):
    return np.frombuffer(buffer, np.uint8).ctypes.data


def test_a_buffer_is_lent_again_only_when_no_view_of_it_is_left():
    transfers = Transfers()
    first = transfers.host_buffer(SIZE)
    place, view = address(first), first[64:]
    view[0] = 77
    del first
    second = transfers.host_buffer(SIZE)
    assert address(second) != place
    del view
    third = transfers.host_buffer(SIZE)
    assert (address(third), third[64]) == (place, 77)
