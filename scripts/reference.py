"""Writes the manual's tables of options, features, probes and backends, from their declarations.

Each goes between `<!-- generated: NAME -->` and `<!-- end -->`.
Usage: python -m scripts.reference [--check]
"""

import argparse
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from tritonbench_attn import emulate, register_backend
from tritonbench_attn.backends.backend import BACKENDS, BaseBackend
from tritonbench_attn.backends.plugins import load_installed_plugins
from tritonbench_attn.cli.commands import COMMANDS, parser_of
from tritonbench_attn.families.linear.backend import LinearBackend
from tritonbench_attn.families.softmax.backend import Backend
from tritonbench_attn.families.softmax.case import FEATURES
from tritonbench_attn.gate.catalog import probes_of
from tritonbench_attn.models.presets import PRESETS
from tritonbench_attn.results.frame import COLUMNS
from tritonbench_attn.workloads.case_options import OPTIONS

PAGES = sorted((Path(__file__).parents[1] / "docs").rglob("*.md"))
_BLOCK = re.compile(r"(<!-- generated: ([\w ]+) -->\n).*?(<!-- end -->)", re.DOTALL)
_EVERYWHERE = ("--help", "--help-all", "--version")
_LAYOUT_KEYWORDS = ("kv_lens", "page_table", "cu_seqlens_q", "cu_seqlens_k")
_SHOWN_ELSEWHERE = re.compile(r"max_seqlen|descale|block_size")


def refreshed(page: str) -> str:
    return _BLOCK.sub(lambda found: f"{found[1]}{_WRITERS[found[2]]()}\n{found[3]}", page)


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cell.replace('|', '&#124;') for cell in row)} |" for row in rows]
    return "\n".join([f"| {' | '.join(titles)} |", "|---" * len(titles) + "|", *lines])


def _options() -> str:
    """Lists what `run` and `check` share, and then what each command adds."""
    rows = {command: dict(_flags_of(command)) for command in COMMANDS}
    shared = {row: group for row, group in rows["run"].items() if row in rows["check"]}
    parts = ["## `run` and `check`"]
    for title in dict.fromkeys(shared.values()):
        own = [row for row, group in shared.items() if group == title]
        parts += [f"### {title[0].upper()}{title[1:]}", _table(("flag", "meaning"), own)]
    for command, flags in rows.items():
        own = [row for row, group in flags.items() if row not in shared and "triton" not in group]
        parts += [f"## `{command}`", _table(("argument", "meaning"), own)]
    return "\n\n".join(parts)


def _flags_of(command: str) -> Iterator[tuple[tuple[str, str], str]]:
    for title, arguments in parser_of(command).sections.items():
        for each in arguments:
            if not set(each.option_strings) & set(_EVERYWHERE):
                yield (f"`{_spelt(each)}`", (each.help or "") % vars(each)), title


def _spelt(argument: argparse.Action) -> str:
    choices = "{" + ",".join(argument.choices) + "}" if argument.choices else ""
    value = "" if argument.nargs == 0 else str(argument.metavar or choices or argument.dest.upper())
    return " ".join(filter(None, [*argument.option_strings[:1], value]))


def _features() -> str:
    rows = [
        (f"`{OPTIONS[name].flag}`", f"`{name}`", f"`{each.keyword}`" if each.keyword else "none")
        for name, each in FEATURES.items()
        if name in OPTIONS
    ]
    return _table(("flag", "field of `Case`", "the keyword that claims it"), rows)


def _probes(family: str) -> str:
    """Leaves out those that the default family has too."""
    listed = probes_of("softmax") if family != "softmax" else {}
    rows = []
    for probe in probes_of(family).values():
        level = next(name for name in ("quick", "default", "full") if probe.is_in_level(name))
        if probe.name not in listed:
            rows.append((f"`{probe.name}`", probe.looks_for, level))
    text = _table(("probe", "what it looks for", "from level"), rows)
    also = [f"`{name}`" for name in probes_of(family) if name in listed]
    return f"{text}\n\nIt also has its own {', '.join(also)}." if also else text


def _softmax_backends() -> str:
    rows = []
    for each in BACKENDS.values():
        if isinstance(each, Backend):
            dtypes = [*each.claimed_dtypes, *(f"{name} cache" for name in each.claimed_kv_dtypes)]
            features = [
                name
                for name in each.list_claims()
                if name not in _LAYOUT_KEYWORDS and not _SHOWN_ELSEWHERE.search(name)
            ]
            cells = ", ".join(dtypes), _batches(each), ", ".join(features)
            rows.append((f"`{each.name}`", _backward(each), *cells))
    return _table(("backend", "backward", "dtypes", "batches", "keywords"), rows)


def _batches(backend: Backend) -> str:
    keywords, needs = backend.keywords, set(backend.needs)
    takes = {
        "dense": needs <= {"v_from_k", "block_mask"},
        "packed": "cu_seqlens_k" in keywords,
        "cache": "kv_lens" in keywords,
        "paged": "page_table" in keywords,
        "mixed": {"cu_seqlens_q", "kv_lens"} <= keywords,
    }
    text = ", ".join(kind for kind, is_taken in takes.items() if is_taken)
    if "v_from_k" in needs:
        return f"{text}; latent only"
    return f"{text}; block masks only" if "block_mask" in needs else text


def _linear_backends() -> str:
    rows = []
    for each in BACKENDS.values():
        if isinstance(each, LinearBackend):
            takes = ("cu_seqlens", "initial_state", "state_indices")
            keywords = ", ".join(name for name in takes if name in each.keywords)
            if "state_indices" in each.needs:
                keywords += "; a pool only"
            cells = ", ".join(each.claimed_variants), ", ".join(each.claimed_dtypes), keywords
            rows.append((f"`{each.name}`", _backward(each), *cells))
    return _table(("backend", "backward", "variants", "dtypes", "keywords"), rows)


def _declarations() -> str:
    """Takes the lines `name: meaning` of the docstring, with the indented lines under them."""
    found = re.findall(
        r"^(\w[\w(), ]*): (.*(?:\n +.*)*)", inspect.getdoc(register_backend) or "", re.M
    )
    rows = [(f"`{name}`", " ".join(meaning.split())) for name, meaning in found]
    return _table(("option", "meaning"), rows)


def _backward(backend: BaseBackend) -> str:
    import torch  # only once the virtual GPU is there

    if backend.is_fwd_only(torch.device("cuda")):
        return "`fwd_only`"
    return "on a GPU" if backend.is_fwd_only(torch.device("cpu")) else "yes"


_WRITERS: dict[str, Callable[[], str]] = {
    "options": _options,
    "features": _features,
    "softmax probes": lambda: _probes("softmax"),
    "linear probes": lambda: _probes("linear"),
    "softmax backends": _softmax_backends,
    "linear backends": _linear_backends,
    "declarations": _declarations,
    "columns": lambda: ", ".join(f"`{name}`" for name in COLUMNS) + ".",
    "presets": lambda: ", ".join(f"`{name}`" for name in PRESETS) + ".",
}


def main(only_checks: bool) -> int:
    emulate("sm_90")  # some backends ask the GPU whether they have a backward
    load_installed_plugins()
    stale = [page for page in PAGES if refreshed(page.read_text()) != page.read_text()]
    for page in stale:
        if only_checks:
            print(f"{page} is out of date: run `make docs`")
        else:
            page.write_text(refreshed(page.read_text()))
    return int(only_checks and bool(stale))


if __name__ == "__main__":
    sys.exit(main(only_checks="--check" in sys.argv))
