import pytest

from triton_rig import DEVICE, shapes  # isort: skip

import samebits_row_kernels.triton
from stream_kernels import check_streams


@pytest.mark.parametrize(("streams", "size"), shapes([(3, 532)], [(4, 2560)]))
def test_streams_agree_with_float64_and_have_the_same_bits_in_any_batch(streams, size):
    check_streams(samebits_row_kernels.triton, streams, size, DEVICE)
