"""What must be the same for one results file to hold rows from two sittings."""

from collections.abc import Mapping
from typing import Any

from tritonbench_attn.config import RunConfig
from tritonbench_attn.errors import UsageError
from tritonbench_attn.results.reader import Run
from tritonbench_attn.results.records import Code, Header, Scalar, code_changes

_SAME_ENVIRONMENT = ("device_type", "device_name", "driver", "python", "cpu_threads", "git_commit")


def method_record(
    config: RunConfig, baseline: str | None, digests: Mapping[str, str]
) -> dict[str, Scalar | list[float]]:
    """The header's `method`: the choices, and the users' files, that the numbers depend on."""
    optional: dict[str, Scalar] = {
        "lossy": config.lossy,
        "config": " ".join(config.configs),
        "each_config": config.each_config,
        "sleep": config.policy.sleep_s,
    }
    return {
        "baseline": baseline,
        "timer": config.timer,
        "cold_cache": config.cold_cache,
        "check": config.check,
        "tolerance": list(config.tolerance) if config.tolerance else None,
        "seed": config.seed,
        **{name: value for name, value in optional.items() if value},
        **config.worker_environment(),
        **{f"digest of {location}": digest for location, digest in digests.items()},
    }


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


def _conditions(header: Mapping[str, Any]) -> dict[str, Any]:
    environment = header.get("environment") or {}
    return {
        **{name: environment.get(name) for name in _SAME_ENVIRONMENT},
        **(environment.get("versions") or {}),
        **(header.get("method") or {}),
        "shard": header.get("shard"),
    }
