"""--suite: a YAML file in which each entry stands for one command's workload flags."""

from collections.abc import Iterator
from importlib import resources
from pathlib import Path

from tritonbench_attn.errors import UsageError, at, unknown
from tritonbench_attn.parsing.documents import parse_tree, read_text, user_path
from tritonbench_attn.workloads.case_options import normalized
from tritonbench_attn.workloads.entries import Entry, EntryReader, sections
from tritonbench_attn.workloads.workload import Workload

_SECTIONS = ("description", "defaults", "cases")
_OTHER_KEYS = ("op", "model", "dtype", "mode", "label")


def shipped_suites() -> dict[str, Path]:
    folder = Path(str(resources.files("tritonbench_attn_suites")))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def suite_workloads(suite: str, flags: Workload) -> Iterator[tuple[str, str, Workload]]:
    """Yields each entry's place, label and workload. --op picks entries; other flags win."""
    path = _find(suite)
    with at(suite):
        text = path.read_text(encoding="utf-8") if suite in shipped_suites() else read_text(path)
        entries = _entries(text, path)
    for entry in entries:
        ops = entry.take("op") or Workload(options=entry.given).operators
        ops = tuple(op for op in ops if op in flags.ops or not flags.ops)
        dtypes, modes, models = entry.take("dtype"), entry.take("mode"), entry.take("model")
        label = " ".join(entry.take("label"))
        workload = Workload(
            ops=ops,
            dtypes=flags.dtypes or dtypes,
            modes=flags.modes or modes,
            models=models,
            options={**entry.given, **flags.options},
        )
        if ops:
            yield f"{suite}: {entry.place}", label, workload


def _find(suite: str) -> Path:
    shipped, path = shipped_suites(), user_path(suite)
    if suite in shipped:
        return shipped[suite]
    if path.suffix or len(path.parts) > 1 or path.is_file():
        return path
    raise unknown("suite", suite, shipped)


def _entries(text: str, path: Path) -> list[Entry]:
    root, reader = parse_tree(text), EntryReader(path, _OTHER_KEYS)
    top = sections(root) or {"cases": root}
    for key in root.keys or ():
        if normalized(key) not in _SECTIONS:
            raise UsageError(f"{root.key_place(key)}: {unknown('section', key[:60], _SECTIONS)}")
    defaults = reader.from_node(top["defaults"]).given if "defaults" in top else {}
    entries = reader.from_nodes(top["cases"]) if "cases" in top else []
    if not entries:
        raise UsageError("it holds no cases")
    for entry in entries:
        inherited = {name: swept for name, swept in defaults.items() if name not in entry.blanks}
        entry.given = inherited | entry.given
    return entries
