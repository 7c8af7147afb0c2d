import tomllib

import tritonbench_attn
from tests.helpers import ROOT


def test_every_package_is_listed_for_the_wheel():
    setuptools = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    found = {
        ".".join([name, *marker.parent.relative_to(ROOT / folder).parts])
        for name, folder in setuptools["package-dir"].items()
        for marker in (ROOT / folder).rglob("__init__.py")
    }
    assert found == set(setuptools["packages"])


def test_the_public_api_is_these_names():
    """Each is a promise for every later release."""
    assert set(tritonbench_attn.__all__) == {
        *("Case", "UsageError", "annotate", "benchmark", "capture", "check", "load_results"),
        *("LinearCase", "emulate", "register_backend", "register_operator"),
    }
    assert all(callable(getattr(tritonbench_attn, name)) for name in tritonbench_attn.__all__)
