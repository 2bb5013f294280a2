"""The messages of the handoff protocol, with no server."""

import pytest

from samebits_server._disaggregation.protocol import mismatch

LONG = "a" * 500


@pytest.mark.parametrize(
    ("decode", "prefill", "shown"),
    [
        ("on", "off", "decode on, prefill off"),
        ("1", 1, "decode '1', prefill 1"),
        (LONG + "X", LONG + "Y", f"decode ...{LONG[:24]}X, prefill ...{LONG[:24]}Y"),
        (LONG, LONG + "Y", f"decode ...{LONG[:24]}, prefill ...{LONG[:24]}Y"),
        ("X" + LONG, "Y" + LONG, f"decode X{LONG[:79]}..., prefill Y{LONG[:79]}..."),
        (f"{LONG}X{LONG}", f"{LONG}Y", f"decode ...{LONG[:24]}X{LONG[:55]}..., prefill ...{LONG[:24]}Y"),
    ],
    ids=["short", "other type", "at the end", "one is longer", "at the start", "in the middle"],
)
def test_a_mismatch_shows_where_the_values_differ(decode, prefill, shown):
    message = mismatch({"same": LONG, "weights": decode}, {"same": LONG, "weights": prefill})
    assert message == f"the decode and prefill servers differ in weights ({shown})"
