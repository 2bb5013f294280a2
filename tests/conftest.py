import pytest

from checkpoints import hybrid_model, write_checkpoint


@pytest.fixture(scope="session")
def hybrid(tmp_path_factory):
    """The folder of a tiny Qwen3.5 with random weights."""
    return write_checkpoint(tmp_path_factory.mktemp("hybrid"), hybrid_model())
