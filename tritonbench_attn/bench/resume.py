"""What must be the same for one results file to hold rows from two sittings."""

from tritonbench_attn.config import RunConfig
from tritonbench_attn.errors import UsageError
from tritonbench_attn.options import options_of
from tritonbench_attn.results.reader import Run
from tritonbench_attn.results.records import Code, Header, Method, code_changes

_SAME_ENVIRONMENT = ("device_type", "device_name", "driver", "python", "cpu_threads", "git_commit")


def method_record(config: RunConfig, baseline: str | None) -> Method:
    """Returns the header's `method`: the choices that the numbers depend on."""
    method: Method = {"baseline": baseline}
    for name, declared in options_of(type(config)).items():
        if declared.is_fixed_by_resume:
            value = getattr(config, name)
            method[name] = list(value) if isinstance(value, tuple) else value
    return method


def require_same(earlier: Run, header: Header, code: Code) -> None:
    if any(row.probe for row in earlier.rows):
        raise UsageError(f"{earlier.path} holds the rows of `check`, which `run` cannot resume")
    then, now = _conditions(earlier.header), _conditions(header)
    changes = [
        f"{name} was {then.get(name)} and is {now.get(name)}"
        for name in then | now
        if then.get(name) != now.get(name)
    ]
    changes = changes or code_changes(earlier.code, code)
    if changes:
        raise UsageError(
            f"cannot resume {earlier.path} in a different environment: {'; '.join(changes)}"
        )


def finishes(earlier: Run, header: Header) -> bool:
    """Whether this header's rows include all that the earlier run set out to write."""
    is_same = earlier.plan.get("sweep") == header["sweep"]
    is_as_long = header["planned_rows"] >= (earlier.plan.get("planned_rows") or 0)
    return earlier.is_finished or (is_same and is_as_long)


def _conditions(header: Header) -> dict[str, object]:
    environment = header.get("environment", {})
    return {
        **{name: environment.get(name) for name in _SAME_ENVIRONMENT},
        **environment.get("versions", {}),
        **method_record(RunConfig(), None),  # an option that is newer than the file had its default
        **header.get("method", {}),
        "shard": header.get("shard"),
    }
