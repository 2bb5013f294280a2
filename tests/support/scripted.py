"""A tiny hybrid, overfitted in seconds to answer with a script of reasoning and tool calls.

It is trained to give each reply after the last few tokens of a prompt, with random tokens before them. Its recurrent
state decays quickly and its attention output is scaled down, so it ignores any system prompt and tools that come first.
"""

import torch
import transformers

from checkpoints import hybrid_model, write_checkpoint, write_tokenizer

AFTER_TOOL_RESULT = "\n</tool_response>"
GENERATION_PROMPT = "<|im_end|>\n<|im_start|>assistant\n<think>\n"


def call(name, **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


# Keyed by how the last message ends; "" stands for every other ending.
WEATHER = {
    "": "I need data.\n</think>\n\nLooking.\n\n" + call("weather", city="Zürich", days=2),
    AFTER_TOOL_RESULT: "All known.\n</think>\n\nSunny, 21 °C.",
    "twice!": "Two zones.\n</think>\n\n" + call("clock", zone="CET") + "\n" + call("clock", zone="UTC+9"),
    "edit:": "Patching.\n</think>\n\n" + call("patch", input='+ "x"'),
}
SCHEMAS = {
    "weather": {
        "type": "object",
        "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
        "required": ["city"],
    },
    "clock": {"type": "object", "properties": {"zone": {"type": "string"}}, "required": ["zone"]},
}
CHAT_TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in SCHEMAS.items()
]
RESPONSES_TOOLS = [{"type": "function", "name": name, "parameters": schema} for name, schema in SCHEMAS.items()]
ANTHROPIC_TOOLS = [{"name": name, "input_schema": schema} for name, schema in SCHEMAS.items()]


def write_scripted_checkpoint(folder, script=WEATHER, steps=100, **overrides):
    write_tokenizer(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    examples = [
        (tokenizer.encode(ending + GENERATION_PROMPT), tokenizer.encode(reply + "<|im_end|>"))
        for ending, reply in script.items()
    ]
    layers = ["linear_attention", "linear_attention", "full_attention"]
    model = hybrid_model(num_hidden_layers=len(layers), layer_types=layers, **overrides)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # On a busy machine, threads that spin for each other take ten times as long.
    try:
        _train(model, examples, steps)
    finally:
        torch.set_num_threads(threads)
    with torch.no_grad():
        model.lm_head.weight *= 32  # So that it keeps to the script at temperature 1 too.
    return write_checkpoint(folder, model)


def _train(model, examples, steps):
    optimiser = torch.optim.Adam(_limit_to_recent_tokens(model), lr=6e-3, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.05, steps)
    noise = torch.Generator().manual_seed(0)
    openings = [(cue, reply[:4]) for cue, reply in examples] * 2  # Choosing the reply is the hard part.
    for _ in range(steps):
        for tokens, labels in (_batch(examples, noise), _batch(openings, noise)):
            model(input_ids=tokens, labels=labels, use_cache=False).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()


@torch.no_grad()
def _limit_to_recent_tokens(model):
    """Freeze the weights that would let it see far back, and return the others."""
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.copy_(torch.tensor([0.05, 0.08, 0.15, 0.4]).log())
        elif name.endswith("dt_bias"):
            weight.fill_(0.5)
        elif "in_proj_a" in name:
            weight.zero_()
        elif "self_attn" in name:
            weight.mul_(0.02 if "o_proj" in name else 1)
        else:
            continue
        weight.requires_grad_(False)
    return [weight for weight in model.parameters() if weight.requires_grad]


def _batch(examples, noise):
    length = 16 + max(len(cue) + len(reply) for cue, reply in examples)
    tokens = torch.randint(256, (len(examples), length), generator=noise)
    labels = torch.full_like(tokens, -100)
    for row, (cue, reply) in enumerate(examples):
        tokens[row, -len(cue + reply) :] = torch.tensor(cue + reply)
        labels[row, -len(reply) :] = torch.tensor(reply)
    return tokens, labels
