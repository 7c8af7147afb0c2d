"""Where scripts/install_test_libraries.sh puts each library."""

import sys
from pathlib import Path


def folder_of(library):
    folder = Path(sys.prefix, "test-libraries", library)
    if not (folder / ".installed").exists():
        heavy = dict.fromkeys(("flash_v4", "flashinfer", "flash_mla"), " heavy")
        group = {"flash_v2": "", **heavy}.get(library, " published")
        raise RuntimeError(
            f"{library} is missing: run scripts/install_test_libraries.sh {sys.executable}{group}"
        )
    return folder


def use(library):
    sys.path.insert(0, str(folder_of(library)))
