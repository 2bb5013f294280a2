"""The cache of compiled kernels: what it keeps, and which changes to the sources make it miss."""

import importlib
import subprocess
import sys

import pytest

from samebits_row_kernels._cpu.pages import _store_kv
from samebits_row_kernels._cpu.runtime import kernel_cache
from samebits_row_kernels._cpu.runtime.kernel import Kernel

FILES = ["__init__.py", "kernel.py", "_cpu/__init__.py", "_cpu/simd/deep/callee.py", "linked/callee.py"]


@pytest.fixture
def package(tmp_path, monkeypatch):
    """The folder of an imported package called `toy`, one of whose subfolders is a symbolic link."""
    folder = tmp_path / "toy"
    (folder / "_cpu/simd/deep").mkdir(parents=True)
    (tmp_path / "elsewhere").mkdir()
    (folder / "linked").symlink_to(tmp_path / "elsewhere")
    for name in FILES:
        (folder / name).write_text("VALUE = 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("toy")
    yield folder
    del sys.modules["toy"]
    kernel_cache._source_digest.cache_clear()


def path_in_a_new_process(module="toy.kernel"):
    kernel_cache._source_digest.cache_clear()
    return kernel_cache.cache_path(module, "add")


@pytest.mark.parametrize("name", [*FILES, "new.py", "_cpu/simd/deep/new.py"])
def test_editing_or_adding_a_source_at_any_depth_changes_the_key(package, name):
    before = path_in_a_new_process()
    (package / name).write_text("VALUE = 2\n")
    assert path_in_a_new_process() != before


def test_moving_a_source_changes_the_key(package):
    before = path_in_a_new_process()
    (package / "_cpu/simd/deep/callee.py").rename(package / "_cpu/simd/callee.py")
    assert path_in_a_new_process() != before


def test_a_change_to_this_library_changes_the_key_of_a_kernel_in_another(package, monkeypatch):
    monkeypatch.setitem(sys.modules, "samebits_row_kernels", sys.modules["toy"])
    before = path_in_a_new_process("pytest")
    (package / "_cpu/simd/deep/callee.py").write_text("VALUE = 2\n")
    assert path_in_a_new_process("pytest") != before


def test_other_files_and_the_place_of_the_install_do_not_change_the_key(package, monkeypatch):
    before = path_in_a_new_process()
    (package / "_cpu/kernel.pyc").write_text("compiled")
    (package / ".#kernel.py").symlink_to("an editor's lock")
    monkeypatch.setattr("toy.__file__", str(package.rename(package.with_name("moved")) / "__init__.py"))
    assert path_in_a_new_process() == before


def test_a_kernel_without_a_source_file_is_refused(package, monkeypatch):
    monkeypatch.delattr("toy.__file__")
    with pytest.raises(ValueError, match="must be in a file, but toy has none"):
        path_in_a_new_process()


def test_kernels_of_one_name_in_two_modules_are_cached_apart(package):
    assert path_in_a_new_process("toy.kernel") != path_in_a_new_process("toy._cpu")


@pytest.mark.skipif(sys.platform != "linux", reason="moves the cache by XDG_CACHE_HOME")
def test_compiled_kernels_are_kept_and_damaged_ones_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    script = "import logging, samebits_row_kernels as k; logging.basicConfig(level='INFO'); k.Team(1)"

    def compiles():
        return (
            "compiling"
            in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stderr
        )

    assert compiles()
    assert not compiles()
    (kept,) = tmp_path.rglob("*.o")
    kept.write_bytes(kept.read_bytes()[:100])
    assert compiles()


def test_a_kernel_whose_compilation_failed_is_compiled_again(monkeypatch):
    kernel = Kernel(_store_kv._body)
    with monkeypatch.context() as patch:
        patch.setattr(Kernel, "_object_code", lambda self: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            _ = kernel.address
    assert kernel.address
