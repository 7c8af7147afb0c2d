"""Makes a virtual environment that holds only what a GPU image does, and pytest.

It links to the packages of the Python that runs this, so it downloads nothing.
Usage: python -m scripts.bare_environment FOLDER
"""

import importlib.metadata
import sys
import sysconfig
import tomllib
import venv
from collections.abc import Iterable
from pathlib import Path

from packaging.requirements import Requirement

from scripts.gpu_check.site_folder import CARRIED

PYPROJECT = Path(__file__).resolve().parents[1] / "pyproject.toml"


def needed(requirements: Iterable[str]) -> set[str]:
    """The names of these distributions, and of all that they require on this machine."""
    found: set[tuple[str, str]] = set()
    waiting = [(Requirement(text), "") for text in requirements]
    while waiting:
        requirement, extra_of_parent = waiting.pop()
        if requirement.marker and not requirement.marker.evaluate({"extra": extra_of_parent}):
            continue
        for extra in ("", *requirement.extras):
            if (requirement.name, extra) not in found:
                found.add((requirement.name, extra))
                required = importlib.metadata.requires(requirement.name) or ()
                waiting += [(Requirement(text), extra) for text in required]
    return {name for name, _ in found}


def create(folder: Path) -> None:
    venv.create(folder, clear=True, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    core = tomllib.loads(PYPROJECT.read_text())["project"]["dependencies"]
    core.remove("ftfy")  # GPU images lack it, so only reading a user's file may need it
    core = [text for text in core if not text.startswith("shtab")]  # only `completion` needs it
    core = [text for text in core if Requirement(text).name not in CARRIED]
    for name in needed([*core, "pytest"]):
        distribution = importlib.metadata.distribution(name)
        for top in {file.parts[0] for file in distribution.files or ()} - {"..", "__pycache__"}:
            if not (site / top).exists():  # NVIDIA's distributions share one folder
                (site / top).symlink_to(str(distribution.locate_file(top)))


if __name__ == "__main__":
    create(Path(sys.argv[1]))
