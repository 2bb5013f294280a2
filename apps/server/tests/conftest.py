import os

import filelock
import pytest

from checkpoints import hybrid_model, write_checkpoint
from image_traffic import CONTEXT, MAX_IMAGES, image_host
from scripted import write_scripted_checkpoint
from servers import serve
from trainer_traffic import FLAGS, save_adapter
from vision_checkpoints import write_vision_checkpoint


@pytest.fixture(scope="session")
def random_model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("random"), hybrid_model())


@pytest.fixture(scope="session")
def server(random_model):
    """Random weights: its output is noise, and it runs for as long as it is allowed to."""
    with serve(random_model) as running:
        yield running


@pytest.fixture(scope="session")
def agent(tmp_path_factory):
    """A model that answers with the script `scripted.WEATHER`. It is trained once for all of xdist's workers."""
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "scripted"
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            write_scripted_checkpoint(tmp_path_factory.mktemp("training")).rename(folder)
    with serve(folder) as running:
        yield running


@pytest.fixture(scope="session")
def small_context(random_model):
    """A context of 256 tokens."""
    with serve(random_model, "--kv-tokens", 256) as running:
        yield running


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    return write_vision_checkpoint(tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="session")
def seeing(vision_model):
    """Random weights with a vision tower. It fetches images from `host`."""
    flags = "--max-model-len", CONTEXT, "--limit-mm-per-prompt", MAX_IMAGES, "--request-memory", "512M"
    with serve(vision_model, "--threads", 1, *flags, "--allowed-media-domains", "127.0.0.1") as running:
        yield running


@pytest.fixture
def host():
    with image_host() as running:
        yield running


@pytest.fixture(scope="session")
def other_model(tmp_path_factory):
    """Other weights of the shape of `random_model`."""
    return write_checkpoint(tmp_path_factory.mktemp("other"), hybrid_model(seed=1))


@pytest.fixture(scope="session")
def adapters(tmp_path_factory):
    return [save_adapter(tmp_path_factory.mktemp("adapter"), seed) for seed in (1, 2)]


@pytest.fixture(scope="session")
def _trainable(random_model):
    with serve(random_model, *FLAGS, "--logprobs-mode", "processed_logprobs") as running:
        yield running


@pytest.fixture
def live(_trainable, random_model):
    """A server that takes updates and gives processed log-probabilities. Each test finds it as it was started."""
    yield _trainable
    engine = _trainable.service.engine
    engine.pause("abort")
    engine.resume()
    for name in engine.adapters:
        engine.unload_adapter(name)
    _trainable.service.live.update_weights(str(random_model))
