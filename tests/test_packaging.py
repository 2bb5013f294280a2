"""Installs go to a folder that is ahead of the checkout on the path, and borrow this environment's dependencies."""

import os
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

from servers import serve_in_process

ROOT = Path(__file__).parents[1]
MEMBERS = sorted(path.parent for path in ROOT.glob("*/*/pyproject.toml"))
GIT_URL = f"git+{ROOT.as_uri()}"
needs_git = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")


def project(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())["project"]


def build(folder, target):
    (wheel,) = WheelBuilder(str(folder)).build(directory=str(target))
    return wheel


def code_in(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name for name in archive.namelist() if ".dist-info/" not in name}


def install(target, *requirements):
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--target", target]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, *requirements], check=True)
    return os.environ | {"PYTHONPATH": str(target)}


def homes(environment, *packages):
    script = f"import importlib.util as u; print(*(u.find_spec(name).origin for name in {packages}), sep='\\n')"
    origins = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    return {Path(origin).parents[1] for origin in origins.splitlines()}


def test_the_root_asks_for_what_its_members_ask_for():
    members, root = [project(member) for member in MEMBERS], project(ROOT)

    def outside(requirements):
        return {requirement for requirement in requirements if not requirement.startswith("samebits-")}

    assert set(root["dependencies"]) == outside(need for member in members for need in member["dependencies"])
    assert root["scripts"] == {name: call for member in members for name, call in member.get("scripts", {}).items()}
    extras = {}
    for member in members:
        for name, needs in member.get("optional-dependencies", {}).items():
            extras.setdefault(name, set()).update(outside(needs))
    assert {name: set(needs) for name, needs in root["optional-dependencies"].items()} == extras


def test_each_member_is_a_typed_wheel_and_the_root_is_their_sum(tmp_path):
    contents = {member: code_in(build(member, tmp_path)) for member in MEMBERS}
    assert len(contents) == 8
    for member, names in contents.items():
        assert f"samebits_{member.name}/py.typed" in names
        assert {name.split("/")[0] for name in names} == {f"samebits_{member.name}"}
    assert code_in(build(ROOT, tmp_path)) == set().union(*contents.values())


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=needs_git)])
def test_an_install_serves_outside_the_checkout(source, hybrid, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    environment = install(tmp_path / "site", GIT_URL if source == "git" else build(ROOT, tmp_path))
    assert homes(environment, *(f"samebits_{member.name}" for member in MEMBERS)) == {tmp_path / "site"}
    for command in ("samebits", "samebits-template"):
        usage = subprocess.check_output([tmp_path / "site" / "bin" / command, "--help"], env=environment, text=True)
        assert usage.startswith(f"usage: {command} ")
    with serve_in_process(tmp_path / "log", "--model", hybrid, env=environment) as server:
        reply = server.post("/v1/completions", prompt="Hello", max_tokens=3, ignore_eos=True)
    assert reply["usage"]["completion_tokens"] == 3


@needs_git
def test_the_gdn_kernels_install_from_two_urls(tmp_path):
    environment = install(tmp_path, *(f"{GIT_URL}#subdirectory=libs/{name}_kernels" for name in ("row", "gdn")))
    assert homes(environment, "samebits_row_kernels", "samebits_gdn_kernels") == {tmp_path}
    script = (
        "import torch, samebits_gdn_kernels as k; print(k.gates(*torch.zeros(2, 1, 1), *torch.zeros(2, 1))[1].item())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "0.5\n"
