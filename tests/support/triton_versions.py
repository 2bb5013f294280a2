"""Installs the oldest and the newest Triton that the kernels are compiled with: `triton_versions.py FOLDER`.

Each goes into a folder of its own, to be put on PYTHONPATH, because torch pins the Triton of an environment.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

VERSIONS = "3.6.0", "3.9.0"


def folder_of(version, parent):
    return Path(parent, f"triton-{version}")


def install(version, parent):
    with tempfile.TemporaryDirectory(dir=parent) as temporary:  # An interrupted install leaves nothing.
        target = Path(temporary, "target")
        options = ["--quiet", "--no-deps", "--no-compile", "--target", target]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, f"triton=={version}"], check=True)
        target.rename(folder_of(version, parent))


if __name__ == "__main__":
    for version in VERSIONS:
        if not folder_of(version, sys.argv[1]).exists():
            install(version, sys.argv[1])
