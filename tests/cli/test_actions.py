import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from rolltree.actions import ActionTokenizer, cut_chunks
from rolltree.cli import app
from rolltree.errors import InputError

JOINTS = ["$\\broken{$ [red]", "wrist\x1b[2J"]
EPISODES = np.random.default_rng(0).normal(size=(5, 30, 2)).cumsum(axis=1) * [100, 0.01]


def run(*arguments):
    result = CliRunner().invoke(app, ["actions", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def write_csv(path, episodes):
    rows = [f"{e},{a!r},{b!r}" for e, frames in enumerate(episodes.tolist()) for a, b in frames]
    path.write_text("\n".join([f"episode,{','.join(JOINTS)}", *rows]))
    return path


def test_fit_reports_the_errors_of_the_saved_tokenizer_on_held_out_episodes(tmp_path):
    data = write_csv(tmp_path / "a.csv", EPISODES)
    figures = json.loads(run("fit", data, "--fps", 5, "--out", tmp_path / "t", "--json"))
    saved, chunks = ActionTokenizer.from_pretrained(tmp_path / "t"), cut_chunks(EPISODES[4:], 5)
    rows = saved.encode(chunks)
    rmse = np.sqrt(((saved.decode(rows) - chunks) ** 2).mean(axis=(0, 1)))
    assert figures["tokens_per_chunk"] == pytest.approx(np.mean([len(ids) for ids in rows]))
    assert [joint["rmse"] for joint in figures["joints"]] == pytest.approx(rmse)
    assert [joint["name"] for joint in figures["joints"]] == JOINTS


def test_report_leaves_out_the_fitted_episodes_in_any_order_and_keeps_names_as_text(tmp_path):
    data = write_csv(tmp_path / "a.csv", EPISODES)
    options = ["--horizon", 5, "--vocab-size", 256, "--out", tmp_path / "t", "--json"]
    fitted = json.loads(run("fit", data, *options))
    write_csv(data, EPISODES[::-1])
    text = run("report", data, "--tokenizer", tmp_path / "t", "--out", tmp_path / "r")
    report = json.loads((tmp_path / "r" / "report.json").read_text())
    assert report["joints"] == fitted["joints"]
    assert f"{report['tokens_per_chunk']:.1f} a chunk" in text
    counts = [p["tokens_per_chunk"] for p in report["curve"] if p["method"] == "phrases"]
    assert counts[0] > counts[1] > counts[2]
    assert JOINTS[0] in text
    assert "\x1b" not in text
    for name in ("reconstruction.png", "tokens_vs_error.png"):
        assert (tmp_path / "r" / name).read_bytes().startswith(b"\x89PNG")


def test_quantiles_come_from_the_frames_and_not_from_stored_statistics(tmp_path):
    for folder in ("meta", "data"):
        (tmp_path / folder).mkdir()
    (tmp_path / "meta" / "info.json").write_text('{"fps": 4}')
    (tmp_path / "meta" / "stats.json").write_text('{"action": {"q01": [25], "q99": [75]}}')
    frames = {"action": np.arange(101.0), "episode_index": np.arange(101) // 51}
    pq.write_table(pa.table(frames), tmp_path / "data" / "file-000.parquet")
    run("fit", tmp_path, "--held-out", 0, "--vocab-size", 64, "--out", tmp_path / "t")
    saved = ActionTokenizer.from_pretrained(tmp_path / "t")
    np.testing.assert_allclose(saved.normalization.apply(np.array([[1], [99]])), [[-1], [1]])
    assert saved.time_horizon == 4


def test_chunks_that_fast_cannot_hold_are_counted(tmp_path):
    episodes = EPISODES.copy()
    episodes[4, 0] = -1e5
    data = write_csv(tmp_path / "a.csv", episodes)
    out = run("fit", data, "--horizon", 5, "--method", "fast", "--out", tmp_path / "t", "--json")
    assert json.loads(out)["refused_chunks"] >= 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "--fps"),
        (["--horizon", 31], "the longest has 30"),
        (["--horizon", 0], "too small"),
        (["--fps", 5, "--held-out", 1], "held-out"),
        (["--fps", 5, "--vocab-size", 8], "vocab_size 8 is too small"),
        (["--fps", 5, "--scale", 8], "has no scale"),
    ],
)
def test_a_wrong_option_is_named_and_writes_nothing(tmp_path, options, message):
    data = write_csv(tmp_path / "a.csv", EPISODES)
    with pytest.raises(InputError, match=message):
        run("fit", data, "--out", tmp_path / "t", *options)
    assert not (tmp_path / "t").exists()
