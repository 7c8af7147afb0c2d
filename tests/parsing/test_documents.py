"""Every text file of a user's is decoded by `read_text`."""

import subprocess
import sys

import pytest

from tests.workloads.common import cases, refusal
from tritonbench_attn.errors import UsageError
from tritonbench_attn.parsing.documents import read_text

WESTERN = ["été", "Größe", "índice", "À 5 €", "4k\u20138k", "µs"]
OTHERS = ["≤4k", "≥8k", "→", "长序列", "힘", "длина", "\U0001f600", "Ã©"]


@pytest.mark.parametrize(
    ("label", "encoding"),
    [
        *((label, "cp1252") for label in WESTERN),
        *(
            (label, encoding)
            for label in WESTERN + OTHERS
            for encoding in ("utf-8", "utf-8-sig", "utf-16")
        ),
    ],
)
def test_a_label_is_read_as_it_was_written(tmp_path, label, encoding):
    file = tmp_path / "shapes.csv"
    file.write_text(f"label,n_heads,seq_len,d_head\n{label},2,64,32\n", encoding=encoding)
    assert [case.label for case in cases(f"--shapes {file}")] == [label]


@pytest.mark.parametrize("content", [b"\xff\xfea\x00b", b"\x89PNG\r\n\x1a\n\x00"])
def test_bytes_that_are_no_text_are_refused(tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(UsageError, match="not a text file"):
        read_text(tmp_path / "file")


def test_only_a_users_file_needs_the_decoding_library(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ftfy", None)
    assert cases("--suite smoke --suite llm_decode --model llama3-8b")
    (tmp_path / "shapes.csv").write_text("n_heads,seq_len,d_head\n2,64,32\n")
    assert "pip install ftfy" in refusal(f"--shapes {tmp_path}/shapes.csv")


def test_importing_the_readers_does_not_import_the_decoding_library():
    program = (
        "import sys, tritonbench_attn.workloads.build, tritonbench_attn.gate.waivers\n"
        "sys.exit('ftfy' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
