import json
import logging
import shutil

import pytest

from gguf_files import write
from samebits_server._errors import CommandError
from samebits_server._serve.generation_config import sampling_defaults
from servers import serve

ROUTE = "/v1/completions"
BODY = {"prompt": "a", "seed": 1, "max_tokens": 12, "ignore_eos": True, "return_token_ids": True}


def with_config(folder, **config):
    (folder / "generation_config.json").write_text(json.dumps(config))
    return folder


def test_the_flags_set_the_defaults_and_the_limit_of_requests(server, random_model, tmp_path):
    model = with_config(shutil.copytree(random_model, tmp_path / "model"), temperature=0.3, top_k=2, max_length=3)
    with serve(model, "--generation-config", "auto", "--max-logprobs", 30) as tuned:
        default, overridden = (tuned.post(ROUTE, **BODY, **f)["choices"] for f in ({}, {"temperature": 1, "top_k": -1}))
        assert len(tuned.post(ROUTE, **BODY, logprobs=30)["choices"][0]["logprobs"]["top_logprobs"][0]) >= 30
        assert "--max-logprobs" in tuned.http.post(ROUTE, json=BODY | {"logprobs": 31}).json()["error"]["message"]
    assert default == server.post(ROUTE, **BODY, temperature=0.3, top_k=2)["choices"] != overridden
    assert overridden == server.post(ROUTE, **BODY)["choices"]


def test_without_auto_the_log_says_what_it_would_set(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    assert sampling_defaults(with_config(tmp_path, temperature=0.6, top_p=0.95), "none") == {}
    assert caplog.messages[0].endswith("--generation-config auto would set temperature 0.6, top_p 0.95")


def test_a_checkpoint_that_does_not_sample_is_greedy(tmp_path):
    assert sampling_defaults(with_config(tmp_path, do_sample=False, temperature=0.6), "auto") == {"temperature": 0}


def test_bad_defaults_stop_only_a_server_that_would_use_them(tmp_path):
    assert sampling_defaults(with_config(tmp_path, top_p="most"), "none") == {}
    with pytest.raises(CommandError, match="top_p must be a number"):
        sampling_defaults(tmp_path, "auto")


def test_a_gguf_file_has_its_defaults_in_its_metadata(tmp_path):
    metadata = {"general.architecture": "llama", "general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    assert sampling_defaults(write(tmp_path / "model.gguf", metadata, {}), "auto") == {"temperature": 0.6, "top_k": 20}
