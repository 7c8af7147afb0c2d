import json

import pytest
import torch
from safetensors.torch import load_file

from tests.families.softmax import naive
from tests.helpers import cli
from tests.models.tiny_models import tiny_model
from tests.workloads.common import cases, problems
from tritonbench_attn import UsageError
from tritonbench_attn.capture_request import CaptureRequest
from tritonbench_attn.cli.main import main
from tritonbench_attn.families.softmax.inputs import make_inputs
from tritonbench_attn.workloads.capturing.command import capture_model

pytestmark = pytest.mark.slow


@pytest.fixture
def capture(tmp_path):
    def run(model_type=None, **request):
        if model_type:
            tiny_model(model_type).save_pretrained(tmp_path / "model")
        request = {"model": str(tmp_path / "model"), "output": str(tmp_path / "out"), **request}
        return capture_model(CaptureRequest(**request), torch.device("cpu"))

    return run


def test_a_saved_model_is_captured_through_prefill_and_decode(capture, tmp_path):
    result = capture("gemma2", seq_len=6, decode_steps=1)
    found, stored = problems(f"--inputs {tmp_path}/out"), load_file(tmp_path / "out")
    assert [problem.op for problem in found] == 6 * ["flash_attention"] + 6 * ["decoding_attention"]
    assert not result.refused and max(result.errors) < 1e-6
    sliding = found[0].case
    assert (sliding.label, sliding.window, sliding.softcap) == ("layers.0.self_attn", (4, 0), 3)
    for number in (0, 1, 6, 7):
        ours = naive.attention(make_inputs(found[number].case, "cpu"))["out"]
        torch.testing.assert_close(ours.float(), stored[f"{number}.out"])


@pytest.mark.parametrize("model_type", ["llama", "t5", "falcon"])
def test_other_routes_to_attention_in_half_precision(capture, model_type):
    result = capture(model_type, seq_len=6, decode_steps=2, dtype="bf16")
    assert not result.refused
    assert {(case.dtype, case.seq_len) for case in result.cases} == {("bf16", 6), ("bf16", 1)}


def test_a_model_that_does_more_than_its_arguments_say_is_refused(capture, monkeypatch, tmp_path):
    from transformers.models.llama import modeling_llama

    eager = modeling_llama.eager_attention_forward

    def warmer(*args, scaling, **kwargs):
        return eager(*args, scaling=2 * scaling, **kwargs)

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", warmer)
    with pytest.raises(UsageError, match=r"layers\.0\.self_attn: the model's output is not"):
        capture("llama", seq_len=6)
    assert not (tmp_path / "out").exists()


def test_remote_code_is_never_run(capture, tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    with pytest.raises(UsageError, match="remote code"):
        capture()
    assert not (tmp_path / "ran").exists()


def test_pickled_weights_are_never_loaded(capture, tmp_path):
    model = tiny_model("gpt2")
    model.config.save_pretrained(tmp_path / "model")
    torch.save(model.state_dict(), tmp_path / "model" / "pytorch_model.bin")
    with pytest.raises(UsageError, match="safetensors"):
        capture()


@pytest.mark.parametrize(
    ("model_type", "asked", "cause"),
    [
        (None, {"model": "./absent"}, "neither a folder nor"),
        ("gpt2", {"seq_len": 1025}, "context of 1024"),
        ("gpt2", {"text": "hello"}, "no tokenizer"),
        ("bert", {"decode_steps": 1}, "KV cache"),
        ("vit", {}, "takes pixel_values"),
        ("bloom", {}, "no attention call was recorded"),
    ],
)
def test_what_cannot_be_captured_says_why(capture, model_type, asked, cause):
    with pytest.raises(UsageError, match=cause):
        capture(model_type, **asked)


@pytest.mark.parametrize("flags", [[], ["--seq-len", "0"], ["--text", " "], ["--dtype", "fp8"]])
def test_bad_flags_exit_2(flags):
    assert main(["capture", "model", *(["-o", "out", *flags] if flags else [])]) == 2


def test_the_command_captures_and_the_capture_replays(tmp_path):
    tiny_model("gpt2", n_layer=2, n_embd=64).save_pretrained(tmp_path / "model")
    done = cli("capture model -o calls.safetensors --seq-len 16 --device cpu", tmp_path)
    assert done.code == 0 and "h.1.attn" in done.stdout, done.stderr
    replay = "--inputs calls.safetensors --only aten,sdpa --device cpu --warmup 0 --rep 1"
    done = cli(replay, tmp_path, save=True)
    assert done.code == 0, done.stderr
    assert [(row["case"]["dtype"], row["accuracy"]["verdict"]) for row in done.rows] == 4 * [
        ("fp32", "pass")
    ]


@pytest.mark.exhaustive
def test_gpt2_agrees_with_the_reference_and_replays_with_verdicts(capture, tmp_path):
    result = capture(model="openai-community/gpt2")
    assert len(result.cases) == 12 and not result.refused and max(result.errors) < 2e-6
    (configured,) = cases("--model openai-community/gpt2 --dtype fp32")
    assert set(result.cases) == {configured}
    done = cli("--inputs out --dtype bf16 --only sdpa,triton_flash --rep 1", tmp_path, save=True)
    assert done.code == 0 and len(done.rows) == 24, done.stderr
    assert {row["accuracy"]["verdict"] for row in done.rows} == {"pass"}
