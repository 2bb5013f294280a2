"""GRPO through a running server, on a toy task: continue a sentence in capital letters.

    samebits serve HuggingFaceTB/SmolLM2-135M-Instruct --allow-weight-updates --logprobs-mode processed_logprobs &
    python examples/grpo.py HuggingFaceTB/SmolLM2-135M-Instruct

The trainer's log-probabilities are the sampler's, so the importance ratio is exactly 1, and a run repeats exactly.
"""

import argparse
from pathlib import Path

import httpx
import torch

from samebits_training import LoraConfig, Policy

PROMPTS = ["The sign on the door said:", "She opened the window and shouted:", "The telegram read:", "Headline:"]
GROUP, REPLY_TOKENS, TEMPERATURE = 8, 12, 0.9
STEPS, LEARNING_RATE, LORA_LEARNING_RATE = 20, 1e-4, 1e-3


def reward(text):
    return sum("A" <= character <= "Z" for character in text) / max(len(text), 1)


def post(server, route, **body):
    response = server.post(route, json=body)
    if response.is_error:
        raise SystemExit(f"{route} failed: {response.text}")
    return response.json()


def publish(policy, server, folder, lora):
    """Have the server sample from the policy as it is now."""
    policy.save(folder)
    if lora:
        post(server, "/v1/load_lora_adapter", lora_name="policy", lora_path=str(folder), load_inplace=True)
    else:
        post(server, "/update_weights", weight_dir=str(folder))


def train(policy, server, folder, steps, learning_rate, lora=False):
    """Yields each step's mean reward, and the importance ratio of each of its tokens."""
    optimizer = torch.optim.AdamW(policy.parameters(), learning_rate, weight_decay=0, fused=True)
    publish(policy, server, folder, lora)
    for step in range(steps):
        sampling = {"n": GROUP, "max_tokens": REPLY_TOKENS, "temperature": TEMPERATURE, "seed": step, "logprobs": 0}
        model = "policy" if lora else "base"
        reply = post(server, "/v1/completions", model=model, prompt=PROMPTS, return_token_ids=True, **sampling)
        choices = reply["choices"]

        rewards = torch.tensor([reward(choice["text"]) for choice in choices]).view(len(PROMPTS), GROUP)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)

        sequences = [choice["prompt_token_ids"] + choice["token_ids"] for choice in choices]
        ratios = []
        for choice, logprobs in zip(choices, policy.logprobs(sequences, TEMPERATURE), strict=True):
            sampled = logprobs.new_tensor(choice["logprobs"]["token_logprobs"])
            ratios.append((logprobs[-len(sampled) :] - sampled).exp())
        loss = -sum(ratio.mean() * each for ratio, each in zip(ratios, advantages.flatten(), strict=True)) / len(ratios)

        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        publish(policy, server, folder, lora)
        yield rewards.mean().item(), torch.cat(ratios).detach()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="the hub name or folder that the server was started with")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--api-key", default="unused")
    parser.add_argument("--out", type=Path, default="grpo-policy", help="where to save, for the server to read")
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--learning-rate", type=float, help=f"default: {LEARNING_RATE}, or {LORA_LEARNING_RATE}")
    parser.add_argument("--lora", action="store_true", help="train an adapter of rank 16")
    flags = parser.parse_args()

    policy = Policy.load(flags.model, lora=LoraConfig(r=16) if flags.lora else None)
    rate = flags.learning_rate or (LORA_LEARNING_RATE if flags.lora else LEARNING_RATE)
    folder = flags.out.resolve() / ("adapter" if flags.lora else "checkpoint")
    with httpx.Client(base_url=flags.url, headers={"Authorization": f"Bearer {flags.api_key}"}, timeout=None) as server:
        for step, (mean, ratios) in enumerate(train(policy, server, folder, flags.steps, rate, flags.lora)):
            least, most = ratios.min().item(), ratios.max().item()
            print(f"step {step}: reward {mean:.3f}, importance ratio {least} to {most}", flush=True)


if __name__ == "__main__":
    main()
