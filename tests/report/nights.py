"""Folders of nightly runs, in which chosen commits slow a kernel."""

from tests.results.records import GPU, row, write

LENGTHS = (512, 1024, 4096, 8192)
TIMES = {"aten": 4.0, "sdpa": 1.5, "mine": 1.0}  # in ms, at the shortest length


def commit(night):
    return f"{night + 1}" * 4 + "abcdef" * 6


def write_nights(
    folder, slowdown=lambda night, length: 1.0, *, nights=8, spread=0.002, subject=None
):
    """`slowdown` gives the factor on the time of `mine`."""
    for night in range(nights):
        rows = []
        for length in LENGTHS:
            for name, ms in TIMES.items():
                ms *= (length / 512) ** 1.8 * (slowdown(night, length) if name == "mine" else 1)
                fields = {"repro": f"tritonbench-attn run --only {name} --seq-len {length}"}
                rows.append(row(name, ms, length=length, spread=spread, seed=night, **fields))
        about = {"git_commit": commit(night), "git_subject": subject or f"Change {night}"}
        write(
            folder / f"{night}.jsonl", rows, GPU | about, started=f"2026-03-{night + 10}T03:00:00Z"
        )
    return folder


def on_long_sequences(night, length):
    return 1.3 if night >= 4 and length >= 4096 else 1.0


def a_little_each_night(night, length):
    return 1.02**night
