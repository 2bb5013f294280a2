import pytest

import samebits_row_kernels
from stream_kernels import check_streams


@pytest.mark.parametrize(("streams", "size"), [(4, 2560), (3, 20)])
def test_streams_agree_with_float64_and_have_the_same_bits_in_any_batch(streams, size):
    check_streams(samebits_row_kernels, streams, size)
