import subprocess
import sys

import pytest

from tests.helpers import ROOT, user_environment

PRELUDE = "import sys; from tritonbench_attn.emulator import interpreter\n"
KERNEL = """
import torch, triton, triton.language as tl

@triton.jit
def double(x):
    tl.store(x, tl.load(x) + tl.load(x))

def launch():
    x = torch.full((1,), 3, dtype=torch.bfloat16)
    double[(1,)](x)
    return x.item()
"""


def python(tmp_path, code, **environment):
    script = tmp_path / "script.py"
    script.write_text(PRELUDE + code)
    return subprocess.run(
        [sys.executable, script],
        env=user_environment(PYTHONPATH=":".join([str(ROOT), *sys.path]), **environment),
        capture_output=True,
        text=True,
    )


def test_enabling_imports_nothing_heavy(tmp_path):
    code = (
        "interpreter.enable(); interpreter.enable()\n"
        "print(interpreter.launch_count(), {'torch', 'triton', 'numpy'} & set(sys.modules))"
    )
    assert python(tmp_path, code).stdout == "0 set()\n"


def test_enabling_without_triton_does_nothing(tmp_path):
    code = (
        "sys.path[:] = [p for p in sys.path if not __import__('os').path.isdir(p + '/triton')]\n"
        "interpreter.enable()\n"
        "import importlib.util; print(importlib.util.find_spec('triton'))"
    )
    assert python(tmp_path, code).stdout == "None\n"


def test_it_is_too_late_once_triton_compiles(tmp_path):
    done = python(tmp_path, "import triton; interpreter.enable()")
    assert "imported before its interpreter was enabled" in done.stderr


@pytest.mark.slow
def test_an_unknown_version_is_tested_and_then_used(tmp_path):
    code = (
        "import triton; triton.__version__ = '9.9.9'; interpreter.enable()\n"
        f"{KERNEL}\n"
        "print(launch(), interpreter.launch_count(),"
        " 'tritonbench_attn.emulator.repairs.self_test' in sys.modules)"
    )
    assert python(tmp_path, code, TRITON_INTERPRET="1").stdout == "6.0 1 True\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        ("", "I.InterpreterBuilder.create_dot = dot", "failed the self-test (bf16 dot; tf32 dot"),
        ("del I.InterpreterBuilder.create_atomic_cas", "", "its internals have changed"),
    ],
)
def test_a_version_that_the_repairs_do_not_fit_is_refused(tmp_path, before, after, cause):
    code = (
        "import triton, triton.runtime.interpreter as I; triton.__version__ = '9.9.9'\n"
        f"dot = I.InterpreterBuilder.create_dot\n{before}\ninterpreter.enable()\n{after}\n"
        f"{KERNEL}\nlaunch()"
    )
    error = python(tmp_path, code, TRITON_INTERPRET="1").stderr
    assert "the interpreter of triton 9.9.9 cannot be trusted" in error
    assert cause in error
