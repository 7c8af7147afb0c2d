import pytest
import torch

from tritonbench_attn import Case, UsageError, annotate, register_backend
from tritonbench_attn.backends.backend import BACKENDS, collect_details
from tritonbench_attn.backends.binding import ContractError
from tritonbench_attn.backends.selection import decide, select, unsupported_reasons
from tritonbench_attn.families.softmax.backend import make_backend
from tritonbench_attn.families.softmax.binding import Binding
from tritonbench_attn.families.softmax.inputs import make_inputs
from tritonbench_attn.problem import Mode
from tritonbench_attn.reasons import Stop

CPU = torch.device("cpu")


def case(**fields):
    return Case.of(**{"batch": 2, "n_heads": 4, "seq_len": 8, "d_head": 16} | fields)


def plain(q, k, v, *, causal=False, **swallowed):
    return q


@pytest.mark.parametrize(
    ("declared", "fields", "reason"),
    [
        ({}, {"softcap": 5.0, "alibi": True}, "does not claim softcap, alibi_slopes"),
        ({}, {"dtype": "fp8"}, "no fp8 support"),
        ({"dtypes": ["bf16"]}, {"dtype": "fp32"}, "no fp32 support"),
        ({"devices": ["cuda"]}, {}, "runs on cuda, not on cpu"),
        ({"head_dims": [16]}, {"d_head_v": 32}, "no head dim 32"),
        ({"unequal_head_dims": False}, {"d_head_v": 32}, "v's head dim must equal q's"),
        ({"gqa": False}, {"n_heads_kv": 2}, "no grouped heads"),
        ({"unequal_lengths": False}, {"seq_len_kv": 9}, "query and key lengths must be equal"),
        ({"seq_multiple": 8}, {"seq_len_kv": 9}, "lengths must be multiples of 8"),
        ({"needs": ["causal"]}, {}, "runs only cases with causal"),
        ({"why_not": lambda case, device: "no"}, {}, "no"),
        ({"unavailable": lambda device: {}["x"]}, {}, "its library is broken: KeyError: 'x'"),
    ],
)
def test_each_limit_gives_its_reason(declared, fields, reason):
    assert list(
        map(str, unsupported_reasons(make_backend(plain, **declared), case(**fields), CPU))
    ) == [reason]


def test_fwd_only_can_depend_on_the_device():
    backend = make_backend(plain, fwd_only=lambda device: device.type == "cpu")
    assert decide(backend, case(), Mode.BWD, CPU, named=False).skip_reason.stop is Stop.FWD_ONLY
    on_gpu = decide(backend, case(), Mode.BWD, torch.device("cuda"), named=True)
    assert (on_gpu.skip_reason, on_gpu.forced) == (None, False)


@pytest.mark.parametrize(
    ("function", "declared", "message"),
    [
        (plain, {"forward_only": True}, "Did you mean 'fwd_only'"),
        (plain, {"dtypes": ["bfloat16"]}, "unknown dtype"),
        (plain, {"devices": "cuda"}, "takes a list"),
        (plain, {"name": "a,b"}, "letters, digits"),
        (plain, {"name": "sdpa"}, "already a backend"),
        (lambda q, k: q, {}, "function of q, k and v"),
        (lambda q, k, v, casual: q, {}, "Did you mean 'causal'"),
    ],
)
def test_a_bad_declaration_names_its_fault(function, declared, message):
    with pytest.raises(UsageError, match=message):
        register_backend(**declared)(function)


def test_the_decorator_returns_the_function_itself():
    assert register_backend(plain) is plain is BACKENDS["plain"].function


def test_only_the_keywords_that_a_case_uses_are_passed():
    def picky(q, k, v, window, *, causal=True, scale=None, softcap=None): ...

    keywords = Binding(make_backend(picky), make_inputs(case(softcap=3.0), CPU)).keywords
    assert keywords == {"window": None, "causal": False, "softcap": 3.0}


def test_bshd_backends_get_contiguous_tensors_and_answer_in_our_layout():
    inputs = make_inputs(case(), CPU).clone("bshd")
    binding = Binding(make_backend(plain, layout="bshd"), inputs, ["q", "k"])
    assert binding.qkv[0].shape == (2, 8, 4, 16) and binding.qkv[0].is_contiguous()
    answer = binding.run(backward=True)
    assert torch.equal(answer["out"], inputs.tensors["q"])
    assert torch.equal(answer["dq"], inputs.grad_out) and not answer["dk"].any()


@pytest.mark.parametrize("wrong", [lambda q: None, lambda q: q[:1], lambda q: q.to("meta")])
def test_something_other_than_an_output_breaks_the_contract(wrong):
    binding = Binding(make_backend(lambda q, k, v: wrong(q)), make_inputs(case(), CPU))
    with pytest.raises(ContractError):
        binding.run(backward=False)


def test_details_are_read_after_the_run():
    chosen = []
    with collect_details() as details:
        annotate(config=lambda: chosen, splits=2)
        chosen.append(64)
    assert details == {"config": "[64]", "splits": 2}


KNOWN = dict.fromkeys(["a", "aten", "b", "mine"], "softmax") | {"fla": "linear", "eager": "linear"}


def test_each_family_of_the_problems_has_its_own_backends_and_baseline():
    baselines = {"default_baselines": ["aten", "eager"]}
    assert select(KNOWN, ["linear"], **baselines).backends == ("eager", "fla")
    both = select(KNOWN, ["softmax", "linear"], **baselines)
    assert both.baselines == {"softmax": "aten", "linear": "eager"}
    assert set(both.backends) == set(KNOWN)


@pytest.mark.parametrize(
    ("flags", "backends"),
    [
        ({}, ("aten", "a", "b", "mine")),
        ({"skip": ["aten"]}, ("a", "b", "mine")),
        ({"only": ["b", "a"]}, ("b", "a")),
        ({"only": ["b", "aten"]}, ("aten", "b")),
        ({"only": ["a"], "baseline": "b"}, ("b", "a")),
        ({"kernels": ["mine"]}, ("aten", "mine")),
        ({"kernels": ["mine"], "only": ["a"]}, ("a", "mine")),
        ({"kernels": ["mine", "b"], "only": ["b"]}, ("b",)),
    ],
)
def test_who_takes_part_with_the_baseline_first(flags, backends):
    selection = select(KNOWN, ["softmax"], default_baselines=["aten", "eager"], **flags)
    assert (selection.backends, selection.baseline) == (backends, backends[0])
    assert selection.named == set(flags.get("only", ()))


@pytest.mark.parametrize(
    ("flags", "backends", "required"),
    [
        ({}, ("aten", "a", "mine"), {"mine"}),
        ({"skip": ["a"]}, ("aten", "mine"), {"mine"}),
        ({"skip": ["aten"]}, ("a", "mine"), {"mine"}),
        ({"only": ["mine"]}, ("mine",), {"mine"}),
        ({"baseline": "b"}, ("b", "a", "mine"), {"b", "mine"}),
    ],
)
def test_a_rival_runs_beside_a_kernel_and_is_not_required(flags, backends, required):
    selection = select(
        KNOWN, ["softmax"], kernels=["mine"], rivals=["a"], default_baselines=["aten"], **flags
    )
    assert (selection.backends, selection.required) == (backends, required)


@pytest.mark.parametrize("flags", [{"only": ["a"]}, {"baseline": "a"}, {}])
def test_skipping_what_was_asked_for_is_refused(flags):
    with pytest.raises(UsageError, match="--skip"):
        select({"a": "softmax"}, ["softmax"], skip=["a"], **flags)


def test_a_chunk_size_with_a_default_of_its_own_is_no_claim():
    from tritonbench_attn.families.softmax.backend import make_backend

    assert make_backend(lambda q, k, v, chunk_size=None: q).keywords == {"chunk_size"}
    assert make_backend(lambda q, k, v, chunk_size=1024: q).keywords == set()
