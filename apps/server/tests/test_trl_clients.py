"""TRL's own clients, unchanged, against a served tiny hybrid."""

from concurrent.futures import ThreadPoolExecutor

import accelerate
import pytest
from trl.generation import vllm_client
from trl.generation.async_vllm_client import AsyncVLLMClient

from trainer_traffic import PROMPT, sample
from waiting import wait_until

SEEDED = {"max_tokens": 6, "generation_kwargs": {"seed": 3, "ignore_eos": True}}


@pytest.fixture
def client(live, monkeypatch):
    """Its constructor insists that vLLM be installed, although only its NCCL transfer uses that."""
    monkeypatch.setattr(vllm_client, "is_vllm_available", lambda: True)
    client = vllm_client.VLLMClient(live.url)
    with client.session:
        yield client


def scored(output):
    """Of the first completion."""
    positions = zip(output["completion_ids"][0], output["logprob_token_ids"][0], output["logprobs"][0], strict=True)
    return [(token, values[ids.index(token)]) for token, ids, values in positions]


@pytest.mark.parametrize("newer_vllm", [False, True])
def test_it_samples(client, live, monkeypatch, newer_vllm):
    monkeypatch.setattr(vllm_client, "_HAS_GENERATE_LOGPROBS", newer_vllm)
    output = client.generate([PROMPT, [7, 8]], n=2, logprobs=3, **SEEDED)
    assert (output["prompt_ids"], len(output["completion_ids"])) == ([PROMPT, [7, 8]], 4)
    assert scored(output) == sample(live)[1]
    assert client.generate([PROMPT, [7, 8]], features=[None, None], n=2, logprobs=3, **SEEDED) == output

    chat = client.chat([[{"role": "user", "content": "Hello"}]], temperature=0.7, **SEEDED)
    assert chat == client.generate(chat["prompt_ids"], temperature=0.7, **SEEDED)


def test_it_scores_what_it_has_sampled_to_the_bit(client):
    output = client.generate([PROMPT], logprobs=100, **SEEDED)
    scores = client.get_sequence_logprobs([PROMPT + output["completion_ids"][0]], [len(PROMPT)])
    assert scores["actual_logprobs"] == [[[logprob] for _, logprob in scored(output)]]
    for name in ("logprobs", "logprob_token_ids"):
        assert scores[name] == [[position[:100] for position in output[name][0]]]


def test_it_is_told_that_there_is_no_nccl_transfer(client, live):
    client.reset_prefix_cache()
    assert (client.get_world_size(), live.metric("pages_used")) == (1, 0)
    with pytest.raises(RuntimeError, match="no weight-transfer engine"):
        client.init_communicator()
    with pytest.raises(Exception, match="/v1/load_lora_adapter"), client.weight_update():
        pass


def test_it_pauses_loads_an_adapter_and_resumes(client, live, adapters):
    accelerate.PartialState(cpu=True)  # For its logger.
    trainer = AsyncVLLMClient(live.url, timeout=60)
    trainer.wait_for_server_ready()
    info = trainer.get_server_info()
    assert (info["lora_config"], info["parallel_config"]["data_parallel_size"]) == (
        {"max_loras": 8, "max_lora_rank": 64},
        1,
    )
    assert (trainer.get_dtype(), trainer.get_max_model_len()) == ("torch.bfloat16", live.service.engine.context_limit)
    base = client.generate([PROMPT], **SEEDED)

    trainer.pause()
    trainer.load_lora_adapter("policy-v1", adapters[0])
    client.model = "policy-v1"
    with ThreadPoolExecutor(1) as thread:
        adapted = thread.submit(client.generate, [PROMPT], **SEEDED)
        wait_until(lambda: live.metric("waiting"))
        assert not adapted.done()
        trainer.resume()
    assert scored(adapted.result()) == sample(live, model="policy-v1")[1] != scored(base)

    trainer.unload_lora_adapter("policy-v1")
    with pytest.raises(Exception, match=r"404.*was unloaded"):
        client.generate([PROMPT], **SEEDED)
