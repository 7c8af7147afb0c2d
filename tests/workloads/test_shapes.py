import json

import pytest

from tests.families.softmax.random_cases import random_case
from tests.workloads.common import cases, ids, problems, refusal

HEADER = "batch,n_heads,seq_len,d_head,causal"
CLEAN = f"{HEADER}\n2,8,4096,64,true\n1,4,128,32,false\n"
CLEAN_IDS = ["b2-h8-s4096-d64-bf16-causal", "b1-h4-s128-d32-bf16"]
ROWS = [
    {"batch": 2, "n_heads": 8, "seq_len": 4096, "d_head": 64, "causal": True},
    {"batch": 1, "n_heads": 4, "seq_len": 128, "d_head": 32, "causal": False},
]
YAML = """\
# comment
cases:
  - &first {Batch: 2, n-heads: 8, seq_len: 4096.0, d_head: "64", causal: yes}
  - <<: *first
    Batch: 1
    n-heads: 4
    seq_len: 128
    d_head: 032
    causal: off
"""


@pytest.fixture
def shapes(tmp_path):
    def flags(content, name="shapes.csv"):
        (path := tmp_path / name).write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        return f"--shapes {path}"

    return flags


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        *(CLEAN.replace(",", delimiter) for delimiter in (";", "\t", "|", " , ")),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", "\n\n,,,,\n", ",,\n")),
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16")),
        f"Formes d'été, 2024\n\n{CLEAN}".encode("cp1252"),
        "sep=;\n" + CLEAN.replace(",", ";").replace("4096", "4096,0"),
        f"Batch, heads and lengths,,,,\n# a note\n{CLEAN}# the end",
        CLEAN.upper(),
        CLEAN.replace("_", "-"),
        CLEAN.replace("_", " ").title(),
        CLEAN.replace("true", "yes").replace("false", ""),
        CLEAN.replace("true", "1").replace("false", "0"),
        *(CLEAN.replace("4096", size) for size in ("4096.0", "4.096E+03", "4 096", '"4096"')),
        CLEAN.replace("\n1,", f"\n{HEADER}\n1,"),
        CLEAN.replace("\n", "\n,").join([",", ""]),
    ],
    ids=lambda content: repr(content[:30]),
)
def test_a_table_as_people_save_it_gives_the_same_cases(shapes, content):
    assert ids(shapes(content)) == CLEAN_IDS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.yaml", YAML),
        ("a.YML", "\ufeff---\n" + YAML.replace("\n", "\r\n")),
        ("a.txt", YAML),
        ("a.json", json.dumps(ROWS)),
        ("a.json", json.dumps({"shapes": ROWS}, indent="\t")),
        ("a.json", json.dumps([row | {"label": "\U0001f600", "window": None} for row in ROWS])),
        ("a", json.dumps(ROWS, separators=(",", ":"))),
        ("a", CLEAN),
    ],
)
def test_yaml_and_json_give_the_same_cases(shapes, name, content):
    assert ids(shapes(content, name)) == CLEAN_IDS


def test_any_case_can_be_written_as_a_row_and_means_the_same_on_any_device(shapes):
    expected = [c for c in map(random_case, range(300)) if not (c.mask_mod or c.score_mod)]
    expected = list(dict.fromkeys(expected))
    flags = shapes(json.dumps([case.to_dict() for case in expected]), "a.json")
    assert cases(flags) == cases(flags, on_cpu=False) == expected


def test_rows_choose_their_operator_and_leave_other_rows_columns_blank(shapes):
    found = problems(
        shapes(
            "n_heads,d_head,seq_len,q_lens,kv_lens,page_size,prefix_len,dtype,dropout,label\n"
            "2,8,16,,,0,,,0.1,=plain\n"
            '2,8,,"3,0,4",,0,,fp16,0,\n'
            "2,8,1,,5 9,4,,,0,\n"
            "2,8,16,,,0,3,,0,\n"
            "2,8,16,,,0,,fp8,0,\n"
        )
    )
    operators = [problem.op.removesuffix("_attention") for problem in found]
    assert operators == ["flash", "varlen", "decoding", "flex", "fp8"]
    assert found[0].case.label == "=plain"


def test_flags_fill_in_what_the_file_leaves_out(shapes):
    flags = shapes("n_heads,d_head,dtype\n8,64,fp32\n")
    assert ids(f"{flags} --seq-len 8,16") == ["b1-h8-s8-d64-fp32", "b1-h8-s16-d64-fp32"]
    decode = f"{flags} --op decoding_attention --seq-len-kv 9 --dtype fp16"
    assert ids(decode) == ["b1-h8-s1x9-d64-fp16-causal-kv9"]
    assert "line 2: seq_len is missing" in refusal(flags)
    assert "--n-heads conflicts with the file" in refusal(f"{flags} --seq-len 8 --n-heads 4")


def test_a_list_in_yaml_is_swept_and_a_path_starts_at_the_file(shapes, tmp_path):
    (tmp_path / "mods.py").write_text("def keep(b, h, row, key): return row >= key")
    text = "{n_heads: 2, d_head: 8, seq_len: [4, 8], window: [1, 0], mask_mod: 'mods.py:keep'}"
    found = cases(shapes(text, "a.yaml"))
    assert [(case.seq_len, case.window) for case in found] == [(4, (1, 0)), (8, (1, 0))]
    assert found[0].mask_mod.location == f"{tmp_path}/mods.py:keep"


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("kv_dtype", "[none, fp8]", [None, "fp8"]),
        ("kv_dtype", "[int8, null]", ["int8", None]),
        ("softcap", "[~, 30]", [None, 30]),
        ("scale", "[None, 1]", [None, 1]),
        ("top_k", "[none, 4]", [None, 4]),
        ("chunk_size", "[none, 4]", [None, 4]),
        ("bias", "[none, head]", [None, "head"]),
        ("dropout", "[none, 0.5]", [0, 0.5]),
        ("page_size", "[none, 4]", [None, 4]),
        ("page_size", "[0, 4]", [None, 4]),
        ("prefix_len", "[none, 4]", [None, 4]),
        ("window", "[none, [3, 0]]", [None, (3, 0)]),
        ("window", "[none, '3,0']", [None, (3, 0)]),
        ("window", "[[1, 0], [3, 0]]", [(1, 0), (3, 0)]),
    ],
)
def test_a_list_sweeps_a_feature_off_and_on(shapes, name, text, expected):
    row = f"{{n_heads: 2, d_head: 8, seq_len: 8, seq_len_kv: 8, {name}: {text}}}"
    assert [getattr(case, name) for case in cases(shapes(row, "a.yaml"))] == expected


def test_a_list_sweeps_a_function_off_and_on(shapes, tmp_path):
    (tmp_path / "mods.py").write_text("def keep(b, h, row, key): return row >= key")
    row = "{n_heads: 2, d_head: 8, seq_len: 8, mask_mod: [none, 'mods.py:keep']}"
    assert [bool(case.mask_mod) for case in cases(shapes(row, "a.yaml"))] == [False, True]


def test_a_flag_sweeps_a_feature_off_and_on():
    assert [case.softcap for case in cases("--seq-len 8 --softcap none,30")] == [None, 30]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.replace("causal", "casual"), "line 1, column 5: unknown column 'casual'"),
        (CLEAN.replace("causal", "N-Heads"), "line 1, column 5: n_heads is also column 2"),
        (CLEAN.replace("4096", '"4,096"'), "line 2, column 3 (seq_len): '4,096' is ambiguous"),
        (CLEAN.replace("4096", "4.096"), "line 2, column 3 (seq_len): '4.096' is ambiguous"),
        (CLEAN.replace("4096", "4,096"), "line 2, column"),
        (CLEAN.replace("4096", "4k"), "line 2, column 3 (seq_len): expected a whole number"),
        (CLEAN.replace("4096", "4.10E+03"), "rounded by a spreadsheet"),
        (CLEAN.replace("128", "12.5"), "line 3, column 3"),
        (CLEAN.replace("\n1,", "\n\n\n0,"), "line 5, column 1"),
        (CLEAN.replace("\n1,", "\n#N/A,"), "line 3, column 1"),
        (CLEAN.replace("\n1,", "\n,"), "line 3, column 1 (batch): it is blank"),
        (CLEAN.replace("false", "maybe"), "line 3, column 5 (causal): expected true or false"),
        (CLEAN.replace(",false", ""), "line 3, column 5 (causal): the row ends"),
        (CLEAN.replace("false", "false,7"), "line 3, column 6"),
        (CLEAN.replace("128", '"128'), "line 3: unexpected end of data"),
        (f"1,2,3,4,true\n{CLEAN}", "line 1: data above the header"),
        ("1,2,3,4\n", "line 1, column 1: expected a header"),
        (f"{HEADER},n_heads_kv\n1,8,4,4,no,3", "line 2: n_heads (8) must be a multiple"),
        (f"{HEADER},scale\n1,8,4,4,no,NaN", "line 2, column 6 (scale): expected a finite"),
        (f"label,{HEADER}\nTotal,3,12,8,8,", "line 2, column 1: this row is a 'Total'"),
        (HEADER, "no cases"),
        ("", "empty"),
        (b"PK\x03\x04\x00\x00", "not a text file"),
        (HEADER + "\n1,1,1,1,1" * 100_001, "the limit is 100,000"),
        ("#" * (9 << 20), "limit of 8 MiB"),
    ],
    ids=lambda text: repr(text[-30:]),
)
def test_a_bad_table_names_its_line_and_column(shapes, content, cause):
    assert cause in refusal(shapes(content))


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("- batch: 1\n  heads: 2", "line 2, column 3: unknown field 'heads'"),
        ("- batch: 1\n  batch: 2", "line 2, column 3: 'batch' is given twice"),
        ("- n-heads: 1\n  N_HEADS: 2", "n_heads is given twice"),
        ("- batch: true", "line 1, column 10: batch: expected a whole number"),
        ("- batch: 1:30", "expected a whole number"),
        ("- batch: {a: 1}", "expected a value"),
        ("- batch: []", "expected a value"),
        ("- kv_lens: [[1, 0], [2, 0]]", "flat list"),
        ("- seq_len: [none, 8]", "seq_len: its list cannot hold 'none'"),
        ("- kv_lens: [8, null]", "kv_lens: its list cannot hold 'null'"),
        ("- window: [255, none]", "expected LEFT,RIGHT"),
        ("- batch: !!python/object/apply:len [[]]", "flat list"),
        ("- 7", "line 1, column 3: expected a case"),
        ("hello", "expected a list of cases"),
        ('[{"batch": 1,\n "n_heads" 2}', "line 2"),
        ("- {batch: 1}\n---\n- {batch: 2}", "a second document"),
        ("&loop [*loop]", "names no earlier anchor"),
        ("[" * 100_000, "nest"),
        ("- " * 100_000, "nests more than 32"),
        (BOMB, "limit of 1,000,000 values"),
        ("- {kv_lens: 60000x1}\n" * 100, "limit of 5,000,000 lengths"),
        ("cases:\n\t- batch: 1", "in '\\t- batch: 1'"),
        ("[]", "no cases"),
    ],
    ids=lambda text: text[:30],
)
def test_bad_yaml_names_its_place(shapes, content, cause):
    assert cause in refusal(shapes(content, "a.yaml"))


def test_a_file_that_cannot_be_read_is_named(tmp_path):
    assert "missing.csv: cannot read it" in refusal(f"--shapes {tmp_path}/missing.csv")
    for flag in ("--shapes", "--suite", "--model", "--inputs"):
        assert "too long" in refusal(f"{flag} {'x' * 300}")
    assert "Is a directory" in refusal(f"--shapes {tmp_path}")
