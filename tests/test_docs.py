"""The docs' examples run, their commands parse, and their links lead somewhere."""

import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from samebits_server import cli
from servers import serve
from vision_checkpoints import write_vision_checkpoint

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("*/*/README.md")])
DEFAULT_URL = "http://127.0.0.1:8000"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(pattern):
    lines = (line for page in PAGES for block in blocks(page, "sh") for line in block.replace("\\\n", " ").splitlines())
    found = [match[1] for line in lines if (match := re.match(pattern, line))]
    assert found
    return found


def name(page):
    return str(page.relative_to(ROOT))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(write_vision_checkpoint(tmp_path_factory.mktemp("vision")), "--kv-tokens", 1024) as server:
        yield server


def test_every_library_has_an_example():
    assert [page.parent.name for page in ROOT.glob("libs/*/README.md") if not blocks(page, "python")] == []


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python") and page.name != "gpu.md"], ids=name)
def test_python_examples_run(page, server, tmp_path):
    """But for the one that needs a GPU, whose call `test:triton` covers."""
    script = "\n".join(blocks(page, "python")).replace(DEFAULT_URL, server.url)
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("command", commands(rf"(curl .*{DEFAULT_URL}.*)"))
def test_curl_examples_are_answered(command, server):
    arguments = shlex.split(command.replace(DEFAULT_URL, server.url), comments=True)
    result = subprocess.run([*arguments, "--fail-with-body"], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    "command", commands(r"(?:.*\s)?(?:samebits |hatch run server:)((?:serve|chat|bench|verify)\b.*)")
)
def test_commands_parse(command):
    assert callable(cli._parser().parse_args(shlex.split(command.removesuffix("&"), comments=True)).run)


def test_the_example_of_a_family_is_the_real_one():
    (example,) = re.findall(r"```python\n(.*?) *```", (ROOT / "docs" / "architecture.md").read_text(), re.DOTALL)
    assert textwrap.dedent(example) in next(ROOT.glob("libs/engine/src/*/_models/qwen3.py")).read_text()


def test_every_flag_of_serve_is_documented(capsys):
    with pytest.raises(SystemExit):
        cli.main(["serve", "--help"])
    flags = set(re.findall(r"(?<=\[)--[a-z-]+", capsys.readouterr().out))
    assert "--chunk-tokens" in flags
    assert flags - set(re.findall(r"--[a-z-]+", (ROOT / "docs" / "flags.md").read_text())) == set()


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "code", page.read_text(), flags=re.DOTALL)
    for path, section in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if section:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert section in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], path
