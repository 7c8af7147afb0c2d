"""One declaration puts an option in --help, in the Python functions and in rerun commands."""

import importlib
from dataclasses import dataclass

import pytest

from tritonbench_attn import api, check
from tritonbench_attn.cli.main import main
from tritonbench_attn.config import CheckConfig, RunConfig
from tritonbench_attn.errors import UsageError
from tritonbench_attn.keywords import flags_from
from tritonbench_attn.options import option, options_of, positive


@dataclass(frozen=True, kw_only=True)
class WithPatience(CheckConfig):
    patience: int = option(1, "how long to wait", positive(int), metavar="N", group="gate")


@pytest.fixture
def one_more_option(monkeypatch):
    """As if the field above were declared in CheckConfig itself."""
    for module in (api, importlib.import_module("tritonbench_attn.cli.check")):
        monkeypatch.setattr(module, "CheckConfig", WithPatience)


def wrong(q, k, v):
    return q * 0


def test_a_new_option_is_in_the_help(one_more_option, capsys):
    with pytest.raises(SystemExit):
        main(["check", "--help-all"])
    assert "--patience N how long to wait" in " ".join(capsys.readouterr().out.split())


@pytest.mark.slow
def test_a_new_option_is_a_keyword_and_is_in_reruns(one_more_option):
    with pytest.raises(AssertionError, match=r"rerun: .* --patience 7 "):
        check(wrong, patience=7, probes=["heads"], trial=1, device="cpu")
    with pytest.raises(UsageError, match="--patience: expected a whole number above 0"):
        check(wrong, patience=0)


@pytest.mark.parametrize("kind", [CheckConfig, RunConfig])
def test_every_option_is_a_keyword_under_both_of_its_names(kind):
    for name, declared in options_of(kind).items():
        for keyword in (name, declared.flag.removeprefix("--").replace("-", "_")):
            assert flags_from(kind, {keyword: "a"}) == {declared.flag: ["a"]}
