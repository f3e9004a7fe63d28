"""No command replaces a file that is not its own earlier output."""

import json
import os
import shutil
from pathlib import Path

import commands
import numpy as np
import pytest
from commands import write_lines

from rolltree import evaluate, export, load_config
from rolltree.actions import ActionTokenizer
from rolltree.errors import InputError

WRITERS = [
    *(f"export run --format {form} --out" for form in ("jsonl", "verl", "trl-sft", "trl-dpo")),
    "pairs run --out",
    "view run --html",
]
TURNS = {"prompt": [{"role": "user", "content": "2+2?"}]} | {
    side: [{"role": "assistant", "content": text}]
    for side, text in (("chosen", "4"), ("rejected", "5"))
}


@pytest.fixture(scope="module")
def runs(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for seed, name in enumerate(("run", "other")):
        settings = {"model.name": str(model_folder()), "eval.samples": 4, "seed": seed}
        settings["context.history"] = True
        evaluate(load_config("dispatch-mini", settings), folder / name, episodes=8, policy="random")
    return folder


@pytest.fixture(autouse=True)
def here(runs, tmp_path, monkeypatch):
    shutil.copytree(runs, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def refused(capsys, command):
    before, done = contents(), commands.run(capsys, *command.split())
    assert (done.code, contents() == before) == (2, True), command
    return done.err


@pytest.mark.parametrize("writer", WRITERS)
def test_a_runs_files_and_a_users_are_refused(writer, capsys):
    Path("link").symlink_to("run")
    Path("run/model").mkdir()
    Path("run/model/config.json").write_text("{}")
    taken = ["run/config.toml", "other/summary.json", "link/run.json", "run/model/config.json"]
    for name in [*taken, "run/metrics.jsonl", "other/episodes/new.parquet"]:
        assert "belongs to the run" in refused(capsys, f"{writer} {name}")
    write_lines(Path("preferences.jsonl"), [TURNS])
    Path("notes.html").write_text("<title>rolltree</title> is what I use.")
    os.mkfifo("pipe")
    for name in ("preferences.jsonl", "notes.html", "pipe"):
        assert f"{name}: already exists" in refused(capsys, f"{writer} {name}")
    assert "is a folder" in refused(capsys, f"{writer} .")
    assert "cannot write in" in refused(capsys, f"{writer} notes.html/out")


@pytest.mark.parametrize("writer", [w for w in WRITERS if "export" not in w])
def test_a_command_replaces_an_empty_file_and_its_own_output(writer, capsys):
    (out := Path("run/out")).touch()
    written = []
    for source in ("run", "other", "run"):
        assert commands.run(capsys, *writer.replace("run", source).split(), out).code == 0
        written.append(out.read_bytes())
    assert written[0] == written[2] != written[1]


@pytest.mark.parametrize("writer", [w for w in WRITERS if "verl" not in w and "view" not in w])
def test_output_that_a_user_added_to_is_kept(writer, capsys):
    commands.run(capsys, *writer.split(), "out")
    with open("out", "a") as file:
        file.write(json.dumps(TURNS) + "\n")
    assert "already exists" in refused(capsys, f"{writer} out")


@pytest.mark.parametrize("place", ["checkpoints/step-00000009", "episodes/more", "model"])
def test_a_run_is_not_begun_among_anothers_files(place, model_folder, capsys):
    command = f"eval qa --set model.name={model_folder()} --episodes 1 --out run/{place}"
    assert "belongs to the run" in refused(capsys, command)


def test_one_commands_output_is_not_anothers_to_replace(capsys):
    commands.run(capsys, "export", "run", "--out", "p.test.jsonl")
    assert "p.test.jsonl" in refused(capsys, "pairs run --out p.jsonl --held-out 1")


@pytest.mark.parametrize("form", ["jsonl", "verl", "trl-sft", "trl-dpo"])
def test_an_export_replaces_a_file_only_on_request_and_never_a_runs(form, capsys):
    (out := Path("out")).touch()
    export("run", out, format=form)
    before = contents()
    with pytest.raises(InputError, match=r"already exists.*--overwrite"):
        export("other", out, format=form)
    with pytest.raises(InputError, match="belongs to the run"):
        export("other", "run/config.toml", format=form, overwrite=True)
    assert contents() == before
    done = commands.run(capsys, "export", "other", "--format", form, "--out", out, "--overwrite")
    assert done.code == 0
    assert out.read_bytes() != before[out]
    assert form == "verl" or b" \n" not in out.read_bytes()


def test_a_tokenizer_replaces_only_one_that_no_model_needs(capsys):
    np.save("moves.npy", np.random.default_rng(0).normal(size=(5, 30, 2)).cumsum(axis=1))
    fit = "actions fit moves.npy --horizon 5 --vocab-size 256 --out"
    for _ in range(2):
        assert commands.run(capsys, *fit.split(), "tokenizer").code == 0
    shutil.copytree("tokenizer", "run/model")
    assert "belongs to the run" in refused(capsys, f"{fit} run/model")
    Path("tokenizer/robot.json").write_text("{}")
    with pytest.raises(InputError, match="the model there needs its tokenizer"):
        ActionTokenizer.from_pretrained("tokenizer").save_pretrained("tokenizer")

    Path("report.json").write_text('{"mine": 1}')
    report = "actions report moves.npy --tokenizer tokenizer --no-curve --out"
    assert "report.json: already exists" in refused(capsys, f"{report} .")
    for _ in range(2):
        assert commands.run(capsys, *report.split(), "report").code == 0
