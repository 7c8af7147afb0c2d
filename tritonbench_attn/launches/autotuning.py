"""Has Triton's autotuners take the configuration that the active log asks for."""

import functools
from collections.abc import Callable
from typing import Any

import triton
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.errors import OutOfResources, PTXASError

from tritonbench_attn.launches import launch_log
from tritonbench_attn.launches.configs import config_name, kernel_of
from tritonbench_attn.phrases import some


class StaticAssertionError(AssertionError):
    """An interpreted `tl.static_assert` failed, so this kernel would not compile."""


class DoesNotFitError(Exception):
    """No configuration of a kernel can launch on the GPU."""


# Triton's autotuner passes over a configuration that raises one of these.
PASSED_OVER = (OutOfResources, PTXASError, CompileTimeAssertionFailure, StaticAssertionError)

running: str | None = None  # the configuration that is being launched


def surviving(tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns the configurations that pruning leaves for this launch, by name."""
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    configs = tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs
    return {config_name(tuner.base_fn.__name__, each.all_kwargs()): each for each in configs}


def run_only(config: Any, run: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Launches with a single configuration, so the autotuner neither times nor remembers."""
    configs, tuner.configs = tuner.configs, [config]
    try:
        return run(tuner, *args, **kwargs)
    finally:
        tuner.configs = configs


def _steered(run: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps an autotuner's `run`, to try its configurations in the order that the log gives."""

    @functools.wraps(run)
    def steered(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        global running
        log = launch_log.active or launch_log.LaunchLog()
        can_tune = not triton.knobs.runtime.interpret
        if running or (can_tune and not (log.configs or log.arrange)):
            return run(tuner, *args, **kwargs)
        configs = surviving(tuner, args, kwargs)
        given = tuner.nargs | kwargs
        order = log.order(list(configs), repr([given.get(name) for name in tuner.keys]))
        if order is None and can_tune:
            return run(tuner, *args, **kwargs)
        if order == []:
            kernel = tuner.base_fn.__name__
            raise NotImplementedError(
                f"here {kernel} has no configuration that --config names, "
                f"but has {some(configs, 3)}"
            )
        for name in order or configs:
            was_chosen = name in log.chosen
            log.chosen[name] = None
            running = name
            try:
                launched = run_only(configs[name], run, tuner, *args, **kwargs)
            except PASSED_OVER as error:
                failure = error
                log.left_out[name] = _why(error)
                if not was_chosen:
                    del log.chosen[name]
                continue
            finally:
                running = None
            if log.covers_same_configs and not can_tune:
                compile_only = functools.partial(_compile_only, run, tuner, args, kwargs)
                for other in order or configs:
                    if other != name and _is_interpreted_alike(
                        tuner, configs[name], configs[other]
                    ):
                        _cover(log, other, functools.partial(compile_only, configs[other]))
            return launched
        if isinstance(failure, OutOfResources) and len(order or configs) < len(configs):
            raise NotImplementedError(f"{name} {_why(failure)}")  # an autotuner takes another
        if isinstance(failure, OutOfResources):
            raise DoesNotFitError(f"no configuration is left: {name} {_why(failure)}") from failure
        raise failure

    return steered


def _is_interpreted_alike(tuner: Any, first: Any, second: Any) -> bool:
    """Whether two configurations differ only in options of the compiler, such as `num_warps`."""
    # A hook or a heuristic sees those options, and so does a parameter that is named like one.
    if first.pre_hook or second.pre_hook or isinstance(tuner.fn, Heuristics):
        return False
    ours, theirs = first.all_kwargs(), second.all_kwargs()
    return all(ours.get(name) == theirs.get(name) for name in tuner.arg_names)


def _compile_only(run: Callable[..., Any], tuner: Any, args: Any, kwargs: Any, config: Any) -> None:
    compiled = run_only(config, run, tuner, *args, **kwargs | {"warmup": True})
    compiled._init_handles()  # which raises if it does not fit the GPU


def _cover(log: launch_log.LaunchLog, name: str, compile_it: Callable[[], None]) -> None:
    """Counts a configuration as tried if it compiles, and as left out if it cannot launch."""
    global running
    running = name
    try:
        compile_it()
        log.same_configs[name] = None
    except PASSED_OVER as error:
        log.left_out[name] = _why(error)
    except Exception:
        others = [each for each in log.chosen if kernel_of(each) != kernel_of(name)]
        log.chosen = dict.fromkeys([*others, name])  # so that the failure and its rerun name it
        raise
    finally:
        running = None


def _why(error: Exception) -> str:
    if isinstance(error, OutOfResources):
        return f"needs more {error.name} than the GPU has: {error.required}, of {error.limit}"
    return "does not assemble" if isinstance(error, PTXASError) else "fails a static assertion"


def _steer(kind: Any, /, **_: Any) -> None:
    """Steers a class of autotuner and its subclasses, which libraries use to cache choices."""
    if "run" in vars(kind):
        kind.run = _steered(kind.run)
    for subclass in kind.__subclasses__():
        _steer(subclass)


@functools.cache
def install() -> None:
    _steer(Autotuner)
    Autotuner.__init_subclass__ = classmethod(_steer)
