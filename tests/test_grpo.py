"""`examples/grpo.py` as users run it, on a tiny hybrid with experts. `benchmarks/rl.py` runs it on SmolLM2."""

import re
import runpy
import statistics
import sys
from pathlib import Path

import pytest

from checkpoints import moe_model, write_checkpoint
from servers import serve

EXAMPLE = str(Path(__file__).parents[1] / "examples" / "grpo.py")
FLAGS = "--allow-weight-updates", "--logprobs-mode", "processed_logprobs"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("moe"), moe_model())


@pytest.fixture
def run(model, capsys, monkeypatch):
    """Returns each step's reward and its least and greatest ratio, and the weights at the end."""

    def example(server, out, *flags):
        arguments = [EXAMPLE, model, "--url", server.url, "--out", out, "--learning-rate", 0.03, *flags]
        monkeypatch.setattr(sys, "argv", list(map(str, arguments)))
        runpy.run_path(EXAMPLE, run_name="__main__")
        steps = re.findall(r"reward (\S+), importance ratio (\S+) to (\S+)", capsys.readouterr().out)
        [weights] = out.glob("*/*.safetensors")
        return [tuple(map(float, each)) for each in steps], weights.read_bytes()

    return example


@pytest.mark.parametrize("flags", [("--steps", 10), ("--steps", 16, "--lora")], ids=["full", "lora"])
def test_the_reward_rises_the_ratio_is_one_and_a_run_repeats(run, model, tmp_path, flags):
    with serve(model, *FLAGS) as server:
        steps, weights = run(server, tmp_path / "first", *flags)
    rewards = [reward for reward, *_ in steps]
    assert statistics.mean(rewards[-2:]) > 2 * statistics.mean(rewards[:2])
    assert [ratios for _, *ratios in steps] == [[1, 1]] * flags[1]

    small = "--kv-tokens", 256, "--snapshots", 2, "--max-running", 5, "--chunk-tokens", 16, "--api-key", "secret"
    with serve(model, *FLAGS, *small) as server:
        assert run(server, tmp_path / "second", *flags, "--api-key", "secret") == (steps, weights)


def test_raw_logprobs_show_in_the_ratio(run, model, tmp_path):
    with serve(model, "--allow-weight-updates") as server:
        [(_, least, greatest)], _ = run(server, tmp_path, "--steps", 1)
    assert least < 0.99
    assert greatest > 1.01


def test_a_server_that_refuses_updates_is_named(run, model, tmp_path):
    with serve(model) as server, pytest.raises(SystemExit, match="--allow-weight-updates"):
        run(server, tmp_path)
