"""The loop of `examples/grpo.py`, with `Policy` and with `transformers` as its trainer, against the same server:

    python benchmarks/rl.py [MODEL] [--plot docs/grpo.png]

`Policy` runs twice, the second time against a new server with other pools and threads. This exits with 1 unless the
reward rises, every ratio is exactly 1, and both runs end with the same weights. The plot needs matplotlib.
"""

import argparse
import hashlib
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

from samebits_training import Policy

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT / "tests" / "support"), str(ROOT / "examples")]
import grpo  # noqa: E402

from policies import oracle_logprobs  # noqa: E402
from servers import serve_in_process  # noqa: E402

FLAGS = "--allow-weight-updates", "--logprobs-mode", "processed_logprobs", "--kv-tokens", 4096
OTHER_FLAGS = "--max-running", 11, "--chunk-tokens", 16, "--threads", 1, "--no-prefix-cache"


class TransformersPolicy:
    """The trainer that disagrees least: FP32 arithmetic, on the matrices as the server rounds them.

    Unrounded master weights would add a mismatch of their own, which mixed-precision training does not have.
    """

    def __init__(self, model):
        self._model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        self.parameters, self.save, self.device = (
            self._model.parameters,
            self._model.save_pretrained,
            self._model.device,
        )

    def __call__(self, *arguments, **options):
        matrices = {name: each for name, each in self._model.named_parameters() if each.ndim > 1 and "conv" not in name}
        rounded = {name: each + (each.bfloat16() - each).detach() for name, each in matrices.items()}
        return torch.func.functional_call(self._model, rounded, arguments, options)

    def logprobs(self, sequences, temperature):
        return oracle_logprobs(self, sequences, temperature)


def run(load, flags, *server_flags):
    """Each step's reward and ratios, the seconds that all took, and the digest of the last weights."""
    with tempfile.TemporaryDirectory() as temporary:
        folder, policy = Path(temporary, "policy"), load(flags.model)
        with serve_in_process(Path(temporary, "log"), flags.model, *FLAGS, *server_flags) as server:
            start = time.perf_counter()
            rewards, ratios = zip(
                *grpo.train(policy, server.http, folder, flags.steps, flags.learning_rate), strict=True
            )
            seconds = time.perf_counter() - start
        digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.glob("*.safetensors"))))
    return rewards, ratios, seconds, digest.hexdigest()[:12]


def plot(runs, path):
    import matplotlib.pyplot as plt

    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    for (name, (rewards, ratios, *_)), colour in zip(runs.items(), ("tab:orange", "tab:blue"), strict=True):
        left.plot(rewards, color=colour, label=name)
        bounds = ([bound(each).item() for each in ratios] for bound in (torch.min, torch.max))
        right.fill_between(range(len(ratios)), *bounds, color=colour, alpha=0.3, linewidth=0)
        right.plot([each.mean().item() for each in ratios], color=colour)
    left.set(title="Mean reward", xlabel="Step")
    right.set(title="Importance ratio of a token: mean and range", xlabel="Step")
    left.legend(title="Trainer")
    for axes in (left, right):
        axes.xaxis.get_major_locator().set_params(integer=True)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=grpo.STEPS)
    parser.add_argument("--learning-rate", type=float, default=grpo.LEARNING_RATE)
    parser.add_argument("--plot", type=Path)
    flags = parser.parse_args()
    transformers.logging.disable_progress_bar()

    runs = {"transformers": run(TransformersPolicy, flags), "samebits": run(Policy.load, flags)}
    again = run(Policy.load, flags, *OTHER_FLAGS)
    print(
        "| Trainer | Reward, first and last step | Tokens whose ratio is 1 | Range of the ratio | Seconds | Weights |"
    )
    print("| --- " * 6 + "|")
    for name, (rewards, ratios, seconds, digest) in (*runs.items(), ("samebits, again", again)):
        each = torch.cat(ratios)
        exact, bounds = f"{(each == 1).sum():,} of {len(each):,}", f"{each.min():.3f} to {each.max():.3f}"
        print(f"| {name} | {rewards[0]:.2f}, {rewards[-1]:.2f} | {exact} | {bounds} | {seconds:.0f} | `{digest}` |")
    if flags.plot:
        plot(runs, flags.plot)
    rewards, ratios, _, digest = runs["samebits"]
    rises = statistics.mean(rewards[-3:]) > 2 * statistics.mean(rewards[:3])
    sys.exit(not (rises and bool((torch.cat(ratios + again[1]) == 1).all()) and digest == again[3]))


if __name__ == "__main__":
    main()
