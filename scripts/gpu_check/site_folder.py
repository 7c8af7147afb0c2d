"""Fills a temporary folder with what a GPU image lacks, so that nothing has to be installed."""

import importlib.util
import os
import sys
import sysconfig
import tomllib
import zipfile
from pathlib import Path

from tritonbench_attn.errors import RunError

ROOT = Path(__file__).resolve().parents[2]
WHEELS = ROOT / "wheels"  # `make gpu-wheels` fills it
CARRIED = ("msgspec",)  # the dependencies of `run` and `check` that GPU images lack


def expose_checkout(site: Path) -> None:
    """Makes this checkout importable, entry points included, without pip or a build backend."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    for package, folder in project["tool"]["setuptools"]["package-dir"].items():
        (site / package).symlink_to(ROOT / folder)
    record = site / "tritonbench_attn-0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: tritonbench-attn\nVersion: 0\n")
    lines = [
        line
        for group, entries in project["project"]["entry-points"].items()
        for line in (f"[{group}]", *(f"{name} = {target}" for name, target in entries.items()))
    ]
    (record / "entry_points.txt").write_text("\n".join(lines) + "\n")
    paths = [str(site), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def unpack_missing(site: Path) -> None:
    """Unpacks the wheel of each carried package that this Python cannot import."""
    python = f"cp{sys.version_info.major}{sys.version_info.minor}"
    machine = sysconfig.get_platform().rpartition("-")[2]
    for name in CARRIED:
        if importlib.util.find_spec(name):
            continue
        wheels = sorted(WHEELS.glob(f"{name}-*-{python}-{python}-*{machine}.whl"))
        if not wheels:
            raise RunError(
                f"{name} is not installed, and {WHEELS} has no wheel of it for {python} on "
                f"{machine}. Run `make gpu-wheels` where pip works, and bring that folder along"
            )
        with zipfile.ZipFile(wheels[-1]) as wheel:
            wheel.extractall(site)
    sys.path.append(str(site))
