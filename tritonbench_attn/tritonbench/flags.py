"""tritonbench's flags: each is translated to ours, or refused by name. None is ignored."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

from tritonbench_attn.config import RunConfig
from tritonbench_attn.errors import UsageError, at, require_known
from tritonbench_attn.options import Flags, last_text, names, one_of
from tritonbench_attn.tritonbench.their_metrics import THEIR_METRICS

_SPELLINGS = {
    "--n-heads-q": "--n-heads",
    "--head-q": "--n-heads",
    "--head-kv": "--n-heads-kv",
    "--head-d": "--d-head",
    "--seq-len-q": "--seq-len",
    "--sm-scale": "--scale",
    "--iter": "--rep",
}
_BLACKWELL = "blackwell_attentions"
_INPUT_TYPES = ("CUSTOMIZED_SHAPES", "FA3_PAPER_SHAPES", "SWEEP_SHAPES")
_FA3_PAPER_SHAPES = Path(__file__).with_name("fa3_paper_shapes.yaml")
_SWEEP_SHAPES = {
    "--batch": "1,2,4,8,16,32",
    "--n-heads": "1,4,8,16",
    "--seq-len": "512,1024,2048,4096,8192,16384",
}
_TIMERS = {
    "triton_do_bench": None,
    "inductor_benchmarker": None,
    "gpu_events": "events",
    "profiler": "profiler",
}
_INSTEAD_OF_SIDES = (
    "--only A,B --baseline A for two backends, --against REF for two revisions of one, or "
    "`compare` on two saved runs"
)

_INSTEAD = {
    "--op-collection": "--op with a comma list, or --suite",
    "--ci": "--suite nightly",
    "--side-a": _INSTEAD_OF_SIDES,
    "--side-b": _INSTEAD_OF_SIDES,
    "--test-only": "the `check` command",
    "--dump-ir": "the `inspect` command",
    "--tritonparse": "the `inspect` command",
    "--gpu-lockdown": "nvidia-smi before the run: clocks are recorded here, never set",
    "--operator-loader": "--kernel or --plugin",
    "--metrics-gpu-backend": "--metrics gpu_peak_mem, which reads torch's allocator",
    "--compile-cold-start": "--metrics compile_time with an empty TRITON_CACHE_DIR",
    "--shuffle-shapes": "--shapes FILE, in the order that you want",
    "--input-sample-mode": "--input-id with a list",
    "--input-loader": "--shapes FILE",
    "--prod-shapes": "--model NAME or --shapes FILE",
    "--export": "the `capture` command and --inputs",
    "--export-dir": "the `capture` command and --inputs",
    "--logging-group": "--benchmark-name, or `report --format hud`",
    "--log-scuba": "`report --format hud`",
    "--power-chart": "the clocks and throttling on each row",
    "--repcnt": "--rep, which is a time",
    "--entropy-criterion": "the default, which samples until the interval is narrow",
    "--bitwise": "--deterministic",
    "--n-heads-q-per-kv": "--n-heads and --n-heads-kv",
    "--gen-cache-size-inputs": "the default, which flushes L2 before each sample",
    "--max-inputs-per-iter": "the default, which flushes L2 before each sample",
    "--pt2-sdpa": "--only sdpa,flex_attention",
    "--additional-inputs": "--shapes FILE",
    "--ragged-shapes": "--op varlen_attention",
    "--dynamic": "the default, which compiles each case for its own shape",
}


_SWITCHES = ("--force", "--keep-going", "--bypass-fail", "--isolate", "--skip-cache-clearing")
# Of those that work. The refused ones stay out of the help.
HELP = {
    **dict.fromkeys(_SWITCHES, "changes nothing, as it is always so"),
    **{theirs: f"the same as {ours}" for theirs, ours in _SPELLINGS.items()},
    "--skip-cache-clearing": "the same as --warm-cache",
    "--latency-measure-mode": "profiler and gpu_events choose those timers",
    "--input-types": f"the shapes of {_BLACKWELL}: {', '.join(_INPUT_TYPES)}",
}
# Each of its flags that we have no option for, with the number of values that argparse is to take.
NARGS: dict[str, int | str | None] = {
    **dict.fromkeys(_SWITCHES, 0),
    **dict.fromkeys((*_SPELLINGS, "--latency-measure-mode", "--input-types")),
    **dict.fromkeys(_INSTEAD, "*"),
}


def translate(given: Flags) -> Flags:
    """Returns the flags in our own terms. Raises UsageError for one that we do not support."""
    for flag in given:
        if flag in _INSTEAD:
            raise UsageError(f"tritonbench's {flag} is not supported. Use {_INSTEAD[flag]}")
    if "--exit-on-exception" in given and ("--keep-going" in given or "--bypass-fail" in given):
        raise UsageError(
            "--exit-on-exception cannot be combined with --keep-going or --bypass-fail"
        )
    flags = {flag: texts for flag, texts in given.items() if flag not in NARGS}
    for theirs, ours in _SPELLINGS.items():
        if theirs in given:
            _carry_over(flags, theirs, ours, last_text(theirs, given[theirs]))
    if "--skip-cache-clearing" in given:
        flags["--warm-cache"] = []
    if (mode := _choice(given, "--latency-measure-mode", _TIMERS)) and (timer := _TIMERS[mode]):
        _carry_over(flags, "--latency-measure-mode", "--timer", timer)
    if metrics := metrics_in(given):
        ours_too = dict.fromkeys(THEIR_METRICS[name].ours for name in metrics)
        flags["--metrics"] = [*given["--metrics"][:-1], ",".join(ours_too)]
    input_types = _choice(given, "--input-types", _INPUT_TYPES)
    if given.get("--op", [])[-1:] == [_BLACKWELL]:
        _add_blackwell_shapes(flags, input_types)
    elif input_types:
        raise UsageError(f"--input-types needs --op {_BLACKWELL}, and no other operator")
    return flags


def metrics_in(given: Flags) -> list[str]:
    """Returns the names that --metrics lists, which may be its or ours."""
    with at("--metrics"):
        listed = names(given["--metrics"][-1]) if given.get("--metrics") else ()
    require_known("metric", listed, THEIR_METRICS)
    return list(dict.fromkeys(listed))


def notices(given: Flags, config: RunConfig) -> Iterator[str]:
    """Yields what will differ from tritonbench."""
    if config.tolerance:
        yield "--rtol and --atol add a test against float64; they never loosen the error budget"
    if config.sleep:
        yield "--sleep times each backend alone, so drift between them shows in their speedups"
    if "--force" in given:
        yield "--force changes nothing: no backend is disabled, and --only forces a backward"
    for mode in given.get("--latency-measure-mode", [])[-1:]:
        if not _TIMERS[mode]:
            yield f"our default timer runs in place of {mode}; each row names it"


def _choice(given: Flags, flag: str, known: Collection[str]) -> str | None:
    return one_of(f"{flag} value", known)(last_text(flag, given[flag])) if flag in given else None


def _carry_over(flags: Flags, theirs: str, ours: str, text: str) -> None:
    if flags.setdefault(ours, [text])[-1:] != [text]:
        raise UsageError(f"{theirs} and {ours} set the same thing, differently")


def _add_blackwell_shapes(flags: Flags, input_types: str | None) -> None:
    if input_types == "FA3_PAPER_SHAPES":
        flags["--shapes"] = [*flags.get("--shapes", []), str(_FA3_PAPER_SHAPES)]
        return
    if input_types == "SWEEP_SHAPES":
        for flag, text in _SWEEP_SHAPES.items():
            _carry_over(flags, "--input-types SWEEP_SHAPES", flag, text)
        return
    length, inputs = ("".join(flags.get(flag, [])[-1:]) for flag in ("--seq-len", "--num-inputs"))
    if all(re.fullmatch(r"[1-9]\d{0,8}", text) for text in (length, inputs)):
        # There, each further input doubles the one length. 32 doublings pass any limit on sizes.
        doublings = range(min(int(inputs), 32))
        flags["--seq-len"] = [",".join(str(int(length) << n) for n in doublings)]
