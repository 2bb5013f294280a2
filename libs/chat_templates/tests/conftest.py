import functools

import hypothesis
import pytest

from chat_models import template_file, write_chat_model
from samebits_chat_templates import ChatTemplate, RenderOptions, from_request

hypothesis.settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("repeatable")


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def published(model_folder):
    """Loads a published template by name."""

    @functools.cache
    def load(name, **options):
        return ChatTemplate.load(model_folder, template=template_file(name), options=RenderOptions(**options))

    return load


@pytest.fixture(scope="session")
def qwen(published):
    return published("qwen3_5_think")


@pytest.fixture(scope="session")
def render(published):
    def render_messages(messages, name="qwen3_5_think", **fields):
        return published(name).render(from_request({"messages": messages, **fields}))

    return render_messages


@pytest.fixture
def from_source(model_folder, tmp_path):
    def load(source, **options):
        (tmp_path / "own.jinja").write_text(source)
        return ChatTemplate.load(model_folder, template=tmp_path / "own.jinja", options=RenderOptions(**options))

    return load
