"""The wheels, and the install commands of the READMEs. Dependencies are borrowed from this environment, not fetched."""

import importlib.metadata
import os
import re
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement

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
    assert len(contents) == 9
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


def link_distributions(site, requirements):
    """Link into `site` what this environment has for these requirements and for theirs, but none of our libraries."""
    site.mkdir(parents=True, exist_ok=True)
    wanted, seen = [Requirement(text) for text in requirements], set()
    while wanted:
        if (requirement := wanted.pop()) in seen:
            continue
        seen.add(requirement)
        found = importlib.metadata.distribution(requirement.name)
        extras = [{"extra": extra} for extra in ("", *requirement.extras)]
        needs = map(Requirement, found.requires or ())
        wanted += [need for need in needs if not need.marker or any(map(need.marker.evaluate, extras))]
        for name in {line.partition(",")[0].partition("/")[0] for line in found.read_text("RECORD").splitlines()}:
            if name != ".." and not (site / name).is_symlink():
                (site / name).symlink_to(found.locate_file(name))


def outside_needs(library):
    """What it and the sibling libraries that it declares need from an index."""
    for need in project(ROOT / "libs" / library)["dependencies"]:
        name = Requirement(need).name.replace("-", "_")
        yield from outside_needs(name.removeprefix("samebits_")) if name.startswith("samebits_") else [need]


def install_alone(library, folder):
    """The Python of a new environment in which the README's command has run. It has only declared dependencies."""
    venv.create(folder / "env", symlinks=True)
    link_distributions(Path(sysconfig.get_path("purelib", vars={"base": folder / "env"})), outside_needs(library))
    link_distributions(folder / "tools", ["pip", "hatchling"])
    readme = (ROOT / "libs" / library / "README.md").read_text()
    (urls,) = re.findall(r"^pip install (.*\$REPOSITORY[^\n]*)", readme, re.MULTILINE)
    python = folder / "env" / "bin" / "python"
    command = f'"$0" -m pip install --quiet --no-index --no-build-isolation --no-compile {urls}'
    settings = {"REPOSITORY": ROOT.as_uri(), "PYTHONPATH": str(folder / "tools")}
    subprocess.run(["bash", "-c", command, python], env=os.environ | settings, check=True)
    return python


def output_of(python, script, *arguments):
    """Isolated from the checkout and from PYTHONPATH."""
    return subprocess.check_output([python, "-I", "-c", script, *arguments], text=True)


@needs_git
def test_the_gdn_kernels_install_from_git_and_need_only_what_they_declare(tmp_path):
    script = """
import importlib.util, torch, samebits_gdn_kernels as kernels, samebits_row_kernels as rows
print(kernels.gates(*torch.zeros(2, 1, 1), *torch.zeros(2, 1))[1].item(), importlib.util.find_spec("safetensors"))
print(rows.linear(torch.ones(1, 16), rows.Weight.pack(torch.ones(1, 16))).item())
"""
    assert output_of(install_alone("gdn_kernels", tmp_path), script).split() == ["0.5", "None", "16.0"]


@needs_git
def test_the_engine_installs_from_git_and_needs_only_what_it_declares(tmp_path):
    script = """
import importlib.util, pathlib, sys
folder = pathlib.Path(sys.argv[2])
sys.path.append(sys.argv[1])
from pin_models import CASES, run
cold, warm = (run(folder / "model", CASES["moe"], folder / "store") for _ in range(2))
print(cold[0] == warm[0], *warm[1], *map(importlib.util.find_spec, ["samebits_chat_templates", "tokenizers"]))
"""
    output = output_of(install_alone("engine", tmp_path), script, ROOT / "tests" / "released", tmp_path)
    assert output.split() == ["True", "48", "16", "None", "None"]
