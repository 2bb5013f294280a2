import pytest

from fake_backend import FakeBackend
from samebits_engine import TierOptions
from stepping import Stepper, request, text


@pytest.mark.parametrize("policy", ["through", "back"])
@pytest.mark.parametrize(("host_cache", "fewest"), [(130_000, 3), (250_000, 6)])
def test_chats_that_take_turns_resume_in_proportion_to_the_host_cache(policy, host_cache, fewest):
    """A chat takes about 30 kB in its last turn."""
    tiers = TierOptions(host_cache=host_cache, write_policy=policy)
    stepper = Stepper(FakeBackend(), kv_tokens=640, snapshots=4, max_running=4, tiers=tiers)
    chats = [text(seed, 300) for seed in range(12)]
    for turn in range(4):
        completions = [stepper.one(request(chat)) for chat in chats]
        for chat, completion in zip(chats, completions, strict=True):
            chat += [token.id for token in completion.tokens] + text(turn, 20)
    assert sum(each.cache_report.reused["host"] >= 300 for each in completions) >= fewest
