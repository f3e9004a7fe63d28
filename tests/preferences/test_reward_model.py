import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from tiny_judge import film, save_encoders, slides

from rolltree.errors import InputError
from rolltree.preferences.footage import Footage, progress_targets
from rolltree.preferences.reward_model import Prediction, RewardModel, evaluate_reward_model
from rolltree.preferences.reward_model.encoders import FeatureCache, _device
from rolltree.preferences.reward_model.fitting import train_reward_model

FIXTURE = Path(__file__).parents[1] / "fixtures" / "reward-model-1"


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    torch.set_num_threads(1)
    folder = tmp_path_factory.mktemp("encoders")
    return save_encoders(folder) | {"cache": folder / "cache", "held_out": 0}


@pytest.fixture(scope="module")
def model(options):
    return train_reward_model(slides([0, 4, 12, 16]), steps=200, **options).model


def test_three_frames_of_21_get_the_progress_of_frames_0_10_and_20():
    frames = np.arange(21, dtype=np.uint8)[:, None, None, None] * np.ones((8, 8, 3), np.uint8)
    footage = Footage([{"task": "a", "frames": frames, "partial_success": s} for s in (100, 40)])
    clip = footage.clip(0, 3)
    assert [frame[0, 0, 0] for frame in clip.frames] == [0, 10, 20]
    assert progress_targets(clip, footage.outcome[0]).tolist() == [0, 0.5, 1]
    assert progress_targets(clip, footage.outcome[1]).tolist() == [0, 0.2, 0.4]
    # Four frames of six are not evenly apart, and their targets must not pretend so.
    uneven = Footage([{"task": "a", "frames": frames[:6], "reward": r} for r in (7, 3)])
    assert progress_targets(uneven.clip(0, 4), uneven.outcome[0]).tolist() == [0, 0.4, 0.6, 1]


def test_success_is_the_top_grade_unless_a_column_says_otherwise():
    rows = [{"task": "a", "frames": "x", "quality_label": q} for q in ("success", "partial")]
    assert Footage(rows).success.tolist() == [1, 0]
    said = [row | {"won": won} for row, won in zip(rows, ("no", "TRUE"), strict=True)]
    assert Footage(said, columns={"success": "won"}).success.tolist() == [0, 1]


def test_it_learns_order_success_and_progress_for_unseen_films(model, options):
    report = evaluate_reward_model(slides([8]), model, cache=options["cache"])
    assert (report.overall.correct, report.overall.pairs, report.success_accuracy) == (6, 6, 1)
    assert report.progress_correlation == pytest.approx(1)
    longer = model.predict("slide right", film(8, row=4, length=21))
    assert longer.progress == pytest.approx((0, 0.5, 1), abs=0.15)


def test_the_text_decides_which_of_two_films_is_better(model):
    for task, shift in (("slide left", -8), ("slide right", 8)):
        asked, opposite = model.predict(task, film(shift)), model.predict(task, film(-shift))
        assert asked.score > opposite.score
        assert asked.success > 0.8 > 0.2 > opposite.success
        assert asked.progress[-1] > 0.8 > 0.2 > opposite.progress[-1]


def test_the_report_of_progress_and_success_is_as_worked_out_on_paper(model, options, monkeypatch):
    # Two failures, two that got halfway, and two successes, whose correlations are 1 and 0.5.
    rows = sorted(slides([8]), key=lambda row: row["quality_label"][:3])
    progress = [(3, 2, 1), (1, 1, 1), (3, 2, 1), (3, 2, 1), (1, 2, 3), (2, 1, 3)]
    said = iter(map(Prediction, progress, (0.1, 0.9, 0.1, 0.1, 0.9, 0.4), range(6)))
    monkeypatch.setattr(model, "judge", lambda *_: next(said))
    report = evaluate_reward_model(rows, model, cache=options["cache"])
    assert report.progress_correlation == pytest.approx(0.75)
    assert report.progress_correlation_of_others == pytest.approx(-0.75)
    assert report.success_accuracy == pytest.approx(4 / 6)


def test_features_are_those_of_plain_transformers(model, options):
    plain = transformers.AutoModel.from_pretrained(options["encoder"])
    pixels = (film(8) / 255 - [0.5, 0.4, 0.3]) / [0.2, 0.3, 0.4]
    states = plain(torch.tensor(pixels).float().permute(0, 3, 1, 2), output_hidden_states=True)
    expected = plain.layernorm(states.hidden_states[1])[:, 1:]
    found = model.encoder(list(film(8))).flatten(1, 2).float()
    torch.testing.assert_close(found, expected, atol=3e-3, rtol=0)


def test_the_cache_holds_each_distinct_frame_once_for_each_encoder(options, tmp_path, caplog):
    def fit(**more):
        return train_reward_model(slides([0]), steps=2, **options | {"cache": tmp_path} | more)

    # The square is seen in the middle, and 2, 4 and 8 pixels to either side.
    first, second = fit(), fit()
    assert (first.frames_encoded, second.frames_encoded) == (7, 0)
    assert first.model.predict("slide left", film(4)) == second.model.predict("slide left", film(4))
    next(tmp_path.rglob("*.safetensors")).write_bytes(b"cut short")
    assert (fit().frames_encoded, "encoded again" in caplog.text) == (1, True)
    assert fit(layers=2).frames_encoded == 7
    assert fit(**save_encoders(tmp_path / "other", seed=1)).frames_encoded == 7


def test_the_cache_keeps_to_its_limit_by_deleting_what_was_used_longest_ago(model, tmp_path):
    frames = [np.full((32, 32, 3), shade, np.uint8) for shade in range(4)]
    (notes := tmp_path / "notes.safetensors").write_bytes(bytes(10**6))
    expected = FeatureCache(model.encoder, tmp_path).features(frames[:1])
    [size] = [path.stat().st_size for path in tmp_path.glob("*/*/*")]
    cache = FeatureCache(model.encoder, tmp_path, 3.5 * size / 1e9)
    for number in (1, 2, 0, 3, 0, 2):
        cache.features([frames[number]])
    assert (cache.encoded, len([*tmp_path.glob("*/*/*")])) == (3, 3)
    assert torch.equal(FeatureCache(model.encoder, tmp_path, 0).features(frames[:1]), expected)
    assert (list(tmp_path.glob("*/*/*")), notes.exists()) == ([], True)
    with pytest.raises(InputError, match="0 GB or more"):
        FeatureCache(model.encoder, tmp_path, float("nan"))


def test_a_saved_model_predicts_the_same_from_many_threads(model, tmp_path):
    model.save_pretrained(tmp_path)
    state = torch.get_rng_state()
    loaded = RewardModel.from_pretrained(tmp_path)
    assert torch.equal(state, torch.get_rng_state())
    assert (loaded.frames, loaded.tasks) == (3, ("slide left", "slide right"))
    cases = [(task, list(film(n - 8, length=n))) for task in loaded.tasks for n in range(1, 17)]
    with ThreadPoolExecutor(8) as threads:
        found = list(threads.map(lambda case: loaded.predict(*case), cases))
    assert found == [model.predict(*case) for case in cases]


def test_an_unknown_task_is_warned_of_once_and_a_long_one_is_not_cut(model, caplog):
    for task in ("slide  left ", "slide", "slide"):
        model.predict(task, film(0))
    assert [message[:52] for message in caplog.messages] == [
        'The reward model was not trained on the task "slide"'
    ]
    with pytest.raises(InputError, match="has 22 tokens"):
        model.predict("left " * 20, film(0))


@pytest.mark.parametrize(("version", "known"), [(1, 0), (2, 24)])
def test_a_model_of_each_format_opens(version, known):
    """Never write these fixtures again."""
    folder = FIXTURE.with_name(f"reward-model-{version}")
    expected = json.loads((folder / "expected.json").read_text())
    found = (model := RewardModel.from_pretrained(folder)).predict("slide right", film(6))
    assert len(model.known.success) == known
    for name, value in expected.items():
        assert getattr(found, name) == pytest.approx(value, abs=0.02)


def _newer(folder):
    path = folder / "reward_model.json"
    path.write_text(path.read_text().replace('"format_version": 1', '"format_version": 3'))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (_newer, "format version 3"),
        (lambda folder: (folder / "reward_model.json").write_text("[]"), "cannot load"),
        (lambda folder: (folder / "reward_model.json").unlink(), "not a saved reward model"),
        (lambda folder: (folder / "reward_model.safetensors").write_text("x"), "is damaged"),
        (lambda folder: save_encoders(folder, seed=1), "does not give the features"),
    ],
)
def test_a_damaged_model_or_another_encoder_is_refused(tmp_path, damage, cause):
    damage(folder := shutil.copytree(FIXTURE, tmp_path / "model"))
    with pytest.raises(InputError, match=cause):
        RewardModel.from_pretrained(folder)


def test_pairs_and_judges_do_not_import_torch():
    code = "import sys, rolltree.preferences, rolltree.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_the_encoders_take_the_ranks_own_gpu(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("LOCAL_RANK", "2")
    assert str(_device()) == "cuda:2"
