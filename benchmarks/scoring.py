"""How much of lm-eval's 8-shot multiple choice is computed? It needs `pip install "lm-eval[api]"`:

    python benchmarks/scoring.py

It serves a tiny hybrid with random weights and SmolLM2's tokenizer, and runs lm-eval on made-up questions with four
choices each. It exits with 1 if the scores differ from those of a server without a prefix cache, or if a task whose
questions share their examples computes a fifth of its tokens.
"""

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from huggingface_hub import hf_hub_download

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "support"))
from checkpoints import hybrid_model, write_checkpoint
from servers import serve_in_process

TARGET, QUESTIONS, SHOTS = 0.2, 40, 8
WORDS = "the of which cell energy water market law plant force state metal river number heat light trade".split()  # noqa: SIM905
LETTERS = {"doc_to_text": "{{question}}\n{{listed}}\nAnswer:", "doc_to_choice": ["A", "B", "C", "D"]}
SENTENCES = {"doc_to_text": "Question: {{question}}\nAnswer:", "doc_to_choice": "choices"}
TASKS = {
    "Letters, as in MMLU": (LETTERS, "first_n"),
    "Sentences, as in ARC": (SENTENCES, "first_n"),
    "Sentences, with other examples for each question": (SENTENCES, "default"),
}


def write_questions(path, count, seed):
    chance = random.Random(seed)
    with path.open("w") as file:
        for _ in range(count):
            question, *choices = (" ".join(chance.choices(WORDS, k=chance.randint(n, 3 * n))) for n in (15, 3, 3, 3, 3))
            listed = "\n".join(f"{letter}. {choice}" for letter, choice in zip("ABCD", choices, strict=True))
            row = {"question": f"{question}?", "choices": choices, "listed": listed, "answer": chance.randrange(4)}
            print(json.dumps(row), file=file)
    return str(path)


def evaluate(server, folder, task, batch_size):
    """The log-likelihoods, and the share of the prompts' tokens that were computed."""
    fields, sampler = task
    files = {"test": write_questions(folder / "test.jsonl", QUESTIONS, 0)}
    files["dev"] = write_questions(folder / "dev.jsonl", 100, 1)
    config = {"task": "choice", "dataset_path": "json", "dataset_kwargs": {"data_files": files}, "test_split": "test"}
    config |= {"fewshot_split": "dev", "fewshot_config": {"sampler": sampler}, "output_type": "multiple_choice"}
    (folder / "choice.yaml").write_text(json.dumps(config | fields | {"doc_to_target": "answer"}))
    server.post("/flush_cache")
    before = [server.metric(f"{name}_tokens_total") for name in ("computed", "prompt")]
    output = Path(tempfile.mkdtemp(dir=folder))
    command = [sys.executable, "-m", "lm_eval", "--model", "local-completions", "--tasks", folder / "choice.yaml"]
    command += ["--model_args", f"base_url={server.url}/v1/completions,model=any,tokenizer_backend=remote"]
    command += ["--num_fewshot", SHOTS, "--batch_size", batch_size, "--log_samples", "--output_path", output]
    environment = os.environ | {"HF_DATASETS_CACHE": str(folder / "datasets")}
    if (done := subprocess.run(map(str, command), env=environment, capture_output=True, check=False)).returncode:
        sys.exit(done.stderr.decode())
    computed, asked = (server.metric(f"{name}_tokens_total") for name in ("computed", "prompt"))
    [samples] = output.rglob("samples_*.jsonl")
    scores = [json.loads(line)["resps"] for line in samples.read_text().splitlines()]
    return scores, (computed - before[0]) / (asked - before[1])


def main():
    missed = False
    with tempfile.TemporaryDirectory() as name:
        model = write_checkpoint((folder := Path(name)) / "model", hybrid_model(vocab_size=49_152))
        for file in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", file), model / file)
        flags = ["--model", model, "--threads", 1, "--kv-tokens", 16384, "--max-running", 8]
        with (
            serve_in_process(folder / "log", *flags, "--snapshots", 8) as server,
            serve_in_process(folder / "cold log", *flags, "--no-prefix-cache") as cold,
        ):
            for title, task in TASKS.items():
                expected, _ = evaluate(cold, folder, task, 16)
                for batch_size in (1, 16):
                    scores, share = evaluate(server, folder, task, batch_size)
                    same = scores == expected and len(scores) == QUESTIONS
                    missed |= not same or (share >= TARGET and task[1] == "first_n")
                    print(f"{title}, batches of {batch_size}: {share:.1%} computed; same scores: {same}", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
