"""The messages of the handoff protocol, with no server."""

import pytest

from samebits_engine import HandoffError
from samebits_server._disaggregation.protocol import mismatch, read_response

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


@pytest.mark.parametrize(
    ("body", "outcome", "cause"),
    [
        ({"outcome": "not_stored", "message": "the disk is full"}, "not_stored", "the disk is full"),
        ({"outcome": "prefill_failed", "message": None}, "prefill_failed", "it gave no cause"),
        ({"outcome": "complete", "position": True, "digest": "d"}, "prefill_failed", "response.position: must be"),
        ({"outcome": "complete", "position": 16}, "prefill_failed", "response.digest: must be"),
        ({"outcome": "timeout", "message": "m"}, "prefill_failed", "response.outcome: must be one of"),
        ([], "prefill_failed", "response: must be an object"),
        (None, "prefill_failed", "not that of a prefill server"),
    ],
)
def test_a_failed_or_malformed_response_names_its_cause(body, outcome, cause):
    with pytest.raises(HandoffError, match=cause) as caught:
        read_response(body)
    assert caught.value.outcome == outcome
