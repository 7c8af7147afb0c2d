"""The engine knows no kind of attention. `make lint` checks the direction of imports."""

import ast
import dataclasses
import re

from tests.helpers import ROOT
from tritonbench_attn import Case
from tritonbench_attn.problem import BaseCase

PACKAGE = ROOT / "tritonbench_attn"
MAY_KNOW_SOFTMAX = {"families", "workloads", "models", "tritonbench"}


def names_in(path):
    """Returns the words of a file's identifiers, and its strings that are single words."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text())):
        for attribute in ("id", "attr", "arg", "name", "value"):
            text = getattr(node, attribute, None)
            if isinstance(text, str) and re.fullmatch(r"[\w-]+", text):
                names.add(text.strip("-").replace("-", "_"))
    return names


def test_only_the_family_and_the_sources_of_cases_name_a_softmax_feature():
    features = {field.name for field in dataclasses.fields(Case)} - set(BaseCase.__annotations__)
    features -= {"scale", "capture", "tree"}  # which also have everyday meanings
    assert {"kv_dtype", "softcap", "window"} <= features
    found = {
        str(path.relative_to(PACKAGE)): named
        for path in PACKAGE.rglob("*.py")
        if path.relative_to(PACKAGE).parts[0] not in MAY_KNOW_SOFTMAX
        and (named := names_in(path) & features)
    }
    assert found == {}
