"""Where scripts/install_test_libraries.sh puts each library."""

import sys
from pathlib import Path


def folder_of(library):
    folder = Path(sys.prefix, "test-libraries", library)
    if not (folder / ".installed").exists():
        group = {"flash_v2": "", "flash_v4": " heavy", "flashinfer": " heavy"}.get(
            library, " published"
        )
        raise RuntimeError(
            f"{library} is missing: run scripts/install_test_libraries.sh {sys.executable}{group}"
        )
    return folder


def use(library):
    sys.path.insert(0, str(folder_of(library)))
