"""Defaults from pyproject.toml."""

import json
import shlex

import pytest

from tests.gate import edited
from tests.helpers import cli
from tests.revisions.repository import Repository
from tritonbench_attn import check
from tritonbench_attn.config import CheckConfig, RunConfig
from tritonbench_attn.defaults import config_with_defaults
from tritonbench_attn.errors import UsageError

PROJECT = """
[tool.tritonbench-attn]
kernel = "kernels/k.py:attention"
waivers = "waivers.yaml"
seed = 3
strict = true

[tool.tritonbench-attn.run]
seq-len = [64, 128]
bwd = true
causal = true
seed = 4
max-slowdown = 10
suite = "smoke"
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    def write(text, encoding="utf-8"):
        Repository(tmp_path).write({"kernels/k.py": edited.source("wide"), "waivers.yaml": "[]"})
        (tmp_path / "pyproject.toml").write_text(text, encoding)
        monkeypatch.chdir(tmp_path)

    return write


def test_each_command_gets_its_own_keys_and_the_shared_ones_that_it_takes(project):
    project(PROJECT)
    gate, run = config_with_defaults(CheckConfig, {}), config_with_defaults(RunConfig, {})
    assert gate.kernels == run.kernels == ("kernels/k.py:attention",)
    assert (gate.waivers, gate.strict, gate.seed, run.seed) == ("waivers.yaml", True, 3, 4)
    assert gate.workload.is_default and run.workload.options["seq_len"] == (64, 128)


def test_a_flag_replaces_the_key_under_any_spelling(project):
    project(PROJECT)
    flags = {"--kernel": ["a.py:f"], "--mode": ["fwd"], "--no-causal": [], "--model": ["gpt2"]}
    run = config_with_defaults(RunConfig, flags)
    assert run.kernels == ("a.py:f",) and run.workload.modes == ("fwd",)
    assert run.workload.options["causal"] == (False,) and not run.workload.suites
    assert config_with_defaults(RunConfig, {"--no-defaults": []}) == RunConfig(no_defaults=True)


def test_a_command_can_switch_off_what_is_shared(project):
    project(f"{PROJECT}\n[tool.tritonbench-attn.check]\nstrict = false")
    assert not config_with_defaults(CheckConfig, {}).strict


def test_a_key_gives_way_if_it_cannot_go_with_the_flags(project):
    project(f"{PROJECT}\n[tool.tritonbench-attn.check]\njobs = 2\nagainst = 'main'")
    assert config_with_defaults(RunConfig, {}).max_slowdown is None
    assert config_with_defaults(RunConfig, {"--against": ["HEAD"]}).max_slowdown == 10
    debugging = config_with_defaults(CheckConfig, {"--debug": []})
    assert (debugging.jobs, debugging.against) == (None, None)


def test_paths_start_at_the_file_and_names_stay_names(project, tmp_path, monkeypatch):
    project(PROJECT.replace('"kernels/', '"mine=kernels/') + 'profile = "traces"')
    monkeypatch.chdir(tmp_path / "kernels")
    run = config_with_defaults(RunConfig, {})
    assert run.kernels == ("mine=k.py:attention",) and run.workload.suites == ("smoke",)
    assert str(run.profile) == "../traces"
    assert config_with_defaults(CheckConfig, {}).waivers == "../waivers.yaml"


def test_the_search_passes_a_file_without_the_table_and_stays_in_the_repository(
    project, tmp_path, monkeypatch
):
    project(PROJECT)
    (tmp_path / "kernels/pyproject.toml").write_text("[project]\nname = 'a'")
    monkeypatch.chdir(tmp_path / "kernels")
    assert config_with_defaults(CheckConfig, {}).seed == 3
    Repository(tmp_path / "kernels")
    assert config_with_defaults(CheckConfig, {}).seed == 0


def test_a_file_that_windows_saved_is_read(project):
    project(PROJECT.replace("\n", "\r\n").replace("seq-len", "seq_len"), "utf-8-sig")
    assert config_with_defaults(RunConfig, {}).workload.options["seq_len"] == (64, 128)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[tool.tritonbench-attn]\nkernal = 'a'", "unknown key 'kernal'.*Did you mean 'kernel'"),
        ("[tool.tritonbench-attn.run]\nseq-lenn = 1", r"unknown key 'seq-lenn' in \[.*run\]"),
        ("[tool.tritonbench-attn.chek]\nseed = 1", "Did you mean 'check'"),
        ("[tool.tritonbench-attn.check]\nrepeats = 2", "which only `run` takes"),
        ("[tool.tritonbench-attn]\nformat = 'json'", "unknown key 'format'"),
        ("[tool.tritonbench-attn]\nseed = 'many'", "--seed: expected a whole number"),
        ("[tool.tritonbench-attn]\nstrict = 'no'", "--strict is a switch"),
        ("[tool.tritonbench-attn]\ncheck = 1", "must be a table"),
        ("[tool.tritonbench_attn]\nseed = 1", r"write \[tool.tritonbench-attn\]"),
        ("[tool.tritonbench-attn]\nseed = ", "not valid TOML"),
    ],
)
def test_a_mistake_names_the_file_and_the_cause(project, text, message):
    project(text)
    with pytest.raises(UsageError, match=f"pyproject.toml: .*{message}"):
        config_with_defaults(CheckConfig, {})


def test_shared_cases_get_a_warning_as_they_shrink_the_gate(project, capsys):
    project("[tool.tritonbench-attn]\nseq-len = 64")
    config_with_defaults(CheckConfig, {})
    assert "seq-len makes `check` gate only those cases" in capsys.readouterr().err


def test_the_function_takes_the_defaults_but_not_their_kernel(project):
    project(PROJECT)
    with pytest.raises(AssertionError, match=r"(?s)^FAIL: lambda .*Defaults from .*--seed 3"):
        check(lambda q, k, v: q * 0, probes=["heads"], trial=1, device="cpu")


@pytest.mark.slow
def test_a_bare_check_names_the_file_and_its_rerun_ignores_it(project, tmp_path):
    project(
        "[tool.tritonbench-attn]\nkernel = 'mine.k:attention'\n[tool.tritonbench-attn.check]\n"
        "probe = ['head_dims']\ndtype = 'bf16'\nfwd-no-grad = true\ndevice = 'cpu'\n"
    )
    (tmp_path / "kernels").rename(tmp_path / "mine")
    found = json.loads(cli("check --format json", tmp_path / "mine").stdout)
    assert found["environment"]["defaults"]["file"] == str(tmp_path / "pyproject.toml")
    (tmp_path / "pyproject.toml").write_text("[tool.tritonbench-attn]\nskip-probe = 'head_dims'")
    assert cli(shlex.split(found["causes"][0]["rerun"])[1:], tmp_path).code == 1
