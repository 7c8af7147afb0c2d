"""Which commit a regression dates from, and what the newest run is held to."""

import shutil

import pytest

from tests.report.nights import a_little_each_night, commit, on_long_sequences, write_nights
from tests.results.records import GPU, row, write
from tests.revisions.repository import Repository
from tritonbench_attn.report import onset_text
from tritonbench_attn.report.overview import Overview
from tritonbench_attn.report.page.charts import trend_points
from tritonbench_attn.results.runs import load_runs
from tritonbench_attn.revisions.onsets import onsets


def overview_of(folder, baseline=None):
    return Overview(load_runs([folder]), load_runs([baseline]) if baseline else ())


def found(overview):
    return [(each.step.after.commit, each.is_open) for each in onsets(overview.histories[0])]


def write_each(folder, *nights, **header):
    for n, rows in enumerate(nights):
        write(folder / f"{n}.jsonl", rows, GPU | {"git_commit": f"commit{n}"}, **header)
    return overview_of(folder)


def test_it_names_the_commit_the_size_and_the_shapes(tmp_path):
    overview = overview_of(write_nights(tmp_path, on_long_sequences))
    (sentence,) = onset_text.open_sentences(overview)
    assert sentence.startswith('mine is slower since 5555abcd "Change 4": time +30.0% (+29.')
    assert sentence.endswith("in 2 of its 4 rows, those with 4096 keys or more")
    (onset,) = onsets(overview.histories[0])
    assert f"bisect --good {commit(3)[:12]} --bad {commit(4)[:12]} run --only mine" in (
        onset_text.bisect_command(onset)
    )


@pytest.mark.parametrize(
    ("factors", "expected"),
    [
        ([1, 2, 1, 1, 1.5], [(4, True), (1, False)]),  # a spike that was undone
        ([1, 1.2, 1.2, 1.5, 1.5], [(1, True), (3, True)]),
        ([1, 2, 1.5, 1.5, 1.5], [(1, True)]),  # undone only in part
        ([1, 0.5, 0.9, 0.9, 0.9], [(2, False)]),  # still faster than the baseline
    ],
)
def test_only_a_step_that_lasts_is_to_blame(tmp_path, factors, expected):
    overview = overview_of(write_nights(tmp_path, lambda night, _: factors[night], nights=5))
    assert found(overview) == [(commit(night), is_open) for night, is_open in expected]


def test_small_slowdowns_add_up_and_no_commit_is_blamed(tmp_path):
    overview = overview_of(write_nights(tmp_path, a_little_each_night))
    assert overview.outcome.headline == "FAIL: 4 regressions, against the baseline 1111abcd"
    (sentence,) = onset_text.open_sentences(overview)
    assert "a little at a time, from 1111abcd" in sentence and "+14.9%" in sentence


def test_an_accepted_baseline_closes_what_came_before_it(tmp_path):
    folder = write_nights(tmp_path / "runs", on_long_sequences)
    shutil.copy(folder / "5.jsonl", tmp_path / "accepted.jsonl")
    overview = overview_of(folder, tmp_path / "accepted.jsonl")
    assert overview.outcome.word == "pass" and len(overview.histories[0].points) == 8
    assert found(overview) == [(commit(4), False)]


def test_a_baseline_of_another_device_is_no_pass(tmp_path):
    other = write(tmp_path / "other.jsonl", [row("mine", length=512)], {"device_name": "Another"})
    assert overview_of(write_nights(tmp_path / "runs"), other).outcome.word == "undecided"


def test_a_slower_night_of_the_same_commit_counts_and_points_at_the_machine(tmp_path):
    for night, ms in enumerate([1.0, 1.0, 2.0]):
        write(tmp_path / f"{night}.jsonl", [row(ms=ms)], GPU | {"git_commit": "same"})
    overview = overview_of(tmp_path)
    assert overview.outcome.word == "fail"
    (onset,) = onsets(overview.histories[0])
    assert "look at the machine" in next(onset_text.remarks(onset))


def test_shards_and_other_sweeps_of_one_commit_are_one_point(tmp_path):
    for n, header in enumerate([{"shard": [1, 2]}, {"shard": [2, 2]}, {"sweep": "other"}]):
        write(tmp_path / f"{n}.jsonl", [row(length=64 + n % 2)], **header)
    (history,) = overview_of(tmp_path).histories
    assert len(history.points) == 1


def test_a_clean_gate_or_sweep_in_between_hides_no_regression(tmp_path):
    gate, other = [row(ms=None, probe="p")], [row(op="decoding_attention")]
    overview = write_each(tmp_path, [row()], gate, [row(ms=2.0)], gate, other)
    assert overview.outcome.headline == "FAIL: 1 regression, against the baseline commit0"


def test_a_later_gate_with_other_trials_is_no_regression(tmp_path):
    trials = [row(ms=None, probe="p", trial=n) for n in range(3)]
    assert write_each(tmp_path, trials, trials[:1]).outcome.word == "pass"


def test_a_trend_marks_regressions_and_ignores_a_new_case(tmp_path):
    nights = [[row()], [row(), row(ms=50.0, length=999)], [row(ms=2.0), row(ms=100.0, length=999)]]
    nights.append([row(status="crash"), row(status="crash", length=999)])
    (points,) = trend_points(write_each(tmp_path, *nights).histories[0]).values()
    assert [point["share"] for point in points] == pytest.approx([1, 1, 2, 2])
    assert [point["regressions"] for point in points] == [0, 0, 2, 2]


def test_a_file_without_its_subject_gets_it_from_the_repository(tmp_path, monkeypatch):
    made = Repository(tmp_path).commit({}, "Use larger tiles")
    write(tmp_path / "0.jsonl", [row()], GPU | {"git_commit": "f" * 40})
    write(tmp_path / "1.jsonl", [row(ms=2.0)], GPU | {"git_commit": made})
    monkeypatch.chdir(tmp_path)
    assert '"Use larger tiles"' in next(onset_text.open_sentences(overview_of(tmp_path)))
