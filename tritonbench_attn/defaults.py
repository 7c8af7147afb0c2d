"""Reads the defaults of `run` and `check` from the table [tool.tritonbench-attn] of pyproject.toml.

A key stands for the flag of its name. The tables `check` and `run` inside it are for one command.
"""

import os
import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

from tritonbench_attn.config import PROGRAM, CheckConfig, Config, RunConfig
from tritonbench_attn.errors import UsageError, at, warn
from tritonbench_attn.keywords import flag_named, flags_from, spellings
from tritonbench_attn.options import Flags, Option, as_words, options_of, unknown_key
from tritonbench_attn.workloads.case_options import CASE_FLAGS, NEGATED_FLAG, OPTIONS
from tritonbench_attn.workloads.workload import Workload

ConfigT = TypeVar("ConfigT", bound=Config)
Table = Mapping[str, Any]

NO_DEFAULTS = "--no-defaults"
_COMMANDS: dict[str, type[Config]] = {"check": CheckConfig, "run": RunConfig}
_SOURCES_OF_CASES = ("--model", "--shapes", "--inputs", "--suite", "--case")
_FILE_FLAGS = [each.flag for each in OPTIONS.values() if each.metavar == "FILE:FUNC"]


def config_with_defaults(
    kind: type[ConfigT], flags: Flags, *, ignoring: Collection[str] = (), **others: Any
) -> ConfigT:
    """Makes a config of the flags, and of the project's defaults for all that they leave open."""
    found = None if NO_DEFAULTS in flags else _find()
    if found is None:
        return kind.from_flags(flags, **others)
    file, table = found
    with at(os.path.relpath(file)):
        defaults = _left_open(kind, _defaults_of(kind, table), flags, ignoring)
        if issubclass(kind, CheckConfig):
            _warn_of_shared_cases(table, defaults)
    paths = _path_flags(kind)
    for flag in paths.keys() & defaults.keys():
        defaults[flag] = [_from_here(text, file.parent, paths[flag]) for text in defaults[flag]]
    # A rerun command or a Slurm shard spells out all that it needs.
    merged: Flags = {**defaults, **flags, NO_DEFAULTS: []}
    if not defaults:
        return kind.from_flags(merged, **others)
    with at(f"with the defaults of {os.path.relpath(file)}"):
        used = {"file": str(file), "flags": as_words(defaults)}
        return kind.from_flags(merged, defaults=used, **others)


def _find() -> tuple[Path, Table] | None:
    """Finds the nearest pyproject.toml that has the table, without leaving the repository."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        file = folder / "pyproject.toml"
        if os.path.isfile(file) and (table := _read(file)) is not None:
            return file, table
        if os.path.lexists(folder / ".git"):
            break
    return None


def _read(file: Path) -> Table | None:
    with at(os.path.relpath(file)):
        try:
            tools = tomllib.loads(file.read_text("utf-8-sig")).get("tool")
        except OSError as error:
            raise UsageError(f"cannot read it: {error.strerror}") from error
        except UnicodeDecodeError as error:
            raise UsageError("it is not UTF-8, which TOML requires") from error
        except tomllib.TOMLDecodeError as error:
            raise UsageError(f"it is not valid TOML: {error}") from error
        if not isinstance(tools, dict):
            return None
        for name in tools:
            if name != PROGRAM and name.lower().replace("_", "-") == PROGRAM:
                raise UsageError(f"write [tool.{PROGRAM}], not [tool.{name}]")
        return _as_table(tools[PROGRAM], f"tool.{PROGRAM}") if PROGRAM in tools else None


def _as_table(value: object, name: str) -> Table:
    if not isinstance(value, dict):
        raise UsageError(f"{name} must be a table, as in [{name}]")
    return value


def _defaults_of(kind: type[Config], table: Table) -> Flags:
    """Returns the flags that the table gives one command. It checks the other's keys too."""
    shared = {key: value for key, value in table.items() if key not in _COMMANDS}
    _require_known(shared, _COMMANDS.values(), table, f"tool.{PROGRAM}")
    defaults: Flags = {}
    for command, their_kind in _COMMANDS.items():
        name = f"tool.{PROGRAM}.{command}"
        own = _as_table(table.get(command, {}), name)
        _require_known(own, [their_kind], shared | dict(own), name)
        if issubclass(kind, their_kind):
            replaced = {_setting(kind, flag_named(kind, key)) for key in own}
            kept = {
                key: value
                for key, value in shared.items()
                if not _is_only_for_others(kind, key)
                and _setting(kind, flag_named(kind, key)) not in replaced
            }
            defaults = flags_from(kind, kept | dict(own))
    return defaults


def _require_known(keys: Table, kinds: Collection[type[Config]], around: Table, name: str) -> None:
    known = {flag for kind in kinds for flag in spellings(kind)} - {NO_DEFAULTS}
    has_own_operator = "op" in around and not {"plugin", "plugins"}.isdisjoint(around)
    for key in keys:
        if any(flag_named(kind, key) in known for kind in kinds):
            continue
        for command, kind in _COMMANDS.items():
            if flag_named(kind, key) in spellings(kind) and kind not in kinds:
                raise UsageError(f"[{name}] has the key {key!r}, which only `{command}` takes")
        # Only a worker knows the flags of a plugin's operator, and it refuses any others.
        if not has_own_operator or isinstance(keys[key], dict):
            names = [flag.removeprefix("--") for flag in known]
            raise unknown_key(key, name, [*names, *_COMMANDS])


def _is_only_for_others(kind: type[Config], key: str) -> bool:
    takers = [each for each in _COMMANDS.values() if flag_named(each, key) in spellings(each)]
    return bool(takers) and not issubclass(kind, tuple(takers))


def _declared(kind: type[Config]) -> dict[str, Option]:
    """Returns the options by each flag that sets them."""
    options = [*options_of(kind).values(), *options_of(Workload).values()]
    return {flag: each for each in options for flag in (each.flag, *each.shorthands)}


def _setting(kind: type[Config], flag: str) -> str:
    """Returns the same text for flags that replace one another, such as --mode and --bwd."""
    if flag in _SOURCES_OF_CASES:
        return "the source of cases"
    if flag == NEGATED_FLAG:
        return flag.replace("--no-", "--")
    declared = _declared(kind).get(flag)
    return declared.flag if declared else flag


def _left_open(
    kind: type[Config], defaults: Flags, given: Flags, ignoring: Collection[str]
) -> Flags:
    """Drops each default that a given flag replaces or excludes, or that lacks what it needs."""
    declared = _declared(kind)
    settings = {_setting(kind, flag) for flag in given}
    excluded = {other for flag in given if flag in declared for other in declared[flag].excludes}
    kept = {}
    for flag, texts in defaults.items():
        own = _setting(kind, flag)
        excludes = declared[flag].excludes if flag in declared else ()
        if own not in {*settings, *excluded, *ignoring} and settings.isdisjoint(excludes):
            kept[flag] = texts
    for flag in list(kept):
        needs = declared[flag].needs if flag in declared else ()
        if needs and not any(needed in kept or needed in given for needed in needs):
            del kept[flag]
    return kept


def _warn_of_shared_cases(table: Table, defaults: Flags) -> None:
    """Warns of cases that were most likely meant for timing, and would shrink the gate."""
    choose_cases = {*_SOURCES_OF_CASES, *CASE_FLAGS} - {"--variant"}
    keys = [key for key in table if flag_named(CheckConfig, key) in choose_cases & set(defaults)]
    if keys:
        warn(
            f"{keys[0]} makes `check` gate only those cases. For the whole gate, move it to "
            f"[tool.{PROGRAM}.run]"
        )


def _path_flags(kind: type[Config]) -> dict[str, bool]:
    """Returns the flags that may name a file, each with whether that file is an output."""
    declared = _declared(kind).items()
    flags = {flag: each.parse is Path for flag, each in declared if each.takes_a_path}
    return flags | dict.fromkeys(_FILE_FLAGS, False)


def _from_here(text: str, folder: Path, is_output: bool) -> str:
    """Makes the path in `[NAME=]path[:part]`, which starts at `folder`, start at this one."""
    parts = re.fullmatch(r"(\w[\w.+-]*=)?(.*?)(:[\w.]+)?", text, re.DOTALL)
    assert parts is not None
    name, path, part = parts.groups("")
    target = folder / path
    is_input = os.path.isfile(target) or ("/" in path and os.path.isdir(target))
    if folder == Path.cwd() or path.startswith(("/", "~")) or not (is_input or is_output):
        return text
    return f"{name}{os.path.relpath(target)}{part}"
