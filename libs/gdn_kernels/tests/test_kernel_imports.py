"""What both kernel libraries export, and that each back end works without the other's compiler."""

import importlib.util
import subprocess
import sys

import pytest

import samebits_gdn_kernels
import samebits_row_kernels


@pytest.mark.parametrize("package", [samebits_row_kernels, samebits_gdn_kernels])
def test_dir_and_a_star_import_give_every_public_name(package):
    imported = {}
    exec(f"from {package.__name__} import *", {}, imported)
    assert sorted(imported) == dir(package)
    assert set(imported) >= {"ARITHMETIC_VERSION", *package._cpu.__all__}
    with pytest.raises(AttributeError, match=f"'{package.__name__}' has no attribute 'missing'"):
        package.missing  # noqa: B018


def output_without(blocked, *lines):
    setup = f"import sys; sys.modules.update(dict.fromkeys({blocked}))"
    imports = "import torch, samebits_row_kernels as row, samebits_gdn_kernels as gdn"
    return subprocess.check_output([sys.executable, "-c", "\n".join([setup, imports, *lines])], text=True).split()


def test_the_cpu_kernels_run_without_triton():
    lines = [
        "x = torch.zeros(1, 1); row.add_bias(x, torch.ones(1)); print(x.item())",
        "print(gdn.gates(*torch.zeros(2, 1, 1), *torch.zeros(2, 1))[1].item())",
    ]
    assert output_without(["triton"], *lines) == ["1.0", "0.5"]


def test_everything_else_imports_without_numba():
    modules = "reference, triton" if importlib.util.find_spec("triton") else "reference"
    lines = [
        f"from samebits_row_kernels import {modules}",
        f"from samebits_gdn_kernels import {modules}",
        "print('linear' in dir(row), 'gates' in dir(gdn), hasattr(row, 'missing'), row.available_cores())",
    ]
    expected = ["True", "True", "False", str(samebits_row_kernels.available_cores())]
    assert output_without(["numba", "llvmlite"], *lines) == expected
