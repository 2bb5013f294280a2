"""Imports every module of one library and runs its README's examples: `hatch run alone:check`.

That environment holds the library's declared dependencies and nothing else, not even pytest.
"""

import importlib
import pkgutil
import re
import sys
import warnings
from pathlib import Path


def main(library):
    warnings.simplefilter("error")
    package = importlib.import_module(f"samebits_{library}")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
    readme = Path(__file__).parents[1] / "libs" / library / "README.md"
    examples = re.findall(r"^```python\n(.*?)^```", readme.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    assert examples, f"{readme} has no example"
    exec(compile("\n".join(examples), readme, "exec"), {"__name__": "__main__"})
    print(f"{package.__name__} works alone on Python {sys.version.split()[0]}")


if __name__ == "__main__":
    main(sys.argv[1])
