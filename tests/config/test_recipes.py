"""A recipe is an ordinary config, and a key that would do nothing is refused."""

import commands
import pytest

from rolltree import InputError, evaluate, load_config, train
from rolltree.config import RECIPES
from rolltree.episodes import EpisodeStore

ROWS = [{"prompt": "a", "answer": "b"}]


@pytest.mark.parametrize("name", RECIPES)
def test_a_copy_of_a_recipe_behaves_the_same_and_data_changes_only_the_tasks(
    name, tmp_path, capsys
):
    assert commands.run(capsys, "init", tmp_path, "--recipe", name).code == 0
    for more in ({}, {"train.algorithm": "sft"}, {"env.name": "qa"}):
        assert load_config(tmp_path / "config.toml", more) == load_config(name, more)
    with_data = load_config(name, {"env.data": ROWS}).as_stored()
    for table in (with_data, *with_data["mixture"].values()):
        del table["env"]["data"]
    assert with_data == load_config(name).as_stored()


def test_an_unknown_recipe_is_named(tmp_path, capsys):
    assert "Did you mean demo?" in commands.run(capsys, "init", tmp_path, "--recipe", "dem").err


@pytest.mark.parametrize(
    ("settings", "needs"),
    [
        ({"train.algorithm": "sft", "train.kl": 0.1}, "train.algorithm=grpo or distill"),
        ({"train.algorithm": "sft", "train.clip_high": 0.3}, "train.algorithm=grpo"),
        ({"train.algorithm": "dpo", "train.loss_mean": "episode"}, "SFT, GRPO"),
        ({"train.dpo_beta": 0.5}, "train.algorithm=dpo"),
        ({"train.batch_size": 64}, "SFT, DPO or train.sft_steps"),
        ({"train.min_reward": 1}, "SFT or train.sft_steps"),
        ({"train.sft_learning_rate": 1}, "train.sft_steps"),
        ({"train.discount": 0.5}, "train.advantage=turn"),
        ({"train.loss": "cispo", "train.clip_low": 0.5}, "a train.loss other than cispo"),
    ],
)
def test_a_key_that_the_algorithm_does_not_read_is_refused(settings, needs, tmp_path):
    key = list(settings)[-1]
    with pytest.raises(InputError, match=f"{key} would do nothing: it is read only with {needs}"):
        train(load_config("qa", settings), tmp_path)


def test_an_override_takes_with_it_the_files_keys_that_depended_on_it(tmp_path):
    assert load_config("demo", {"train.algorithm": "sft"}).train.entropy_bonus == 0
    assert load_config("research", {"train.sft_steps": 0}).train.sft_learning_rate is None
    (tmp_path / "own.toml").write_text('[train]\nalgorithm = "sft"\nkl = 0.1')
    with pytest.raises(InputError, match=r"train\.kl would do nothing"):
        train(load_config(tmp_path / "own.toml"), tmp_path / "run")


AGENT = """
import json, urllib.request
def solve(base_url, api_key):
    body = json.dumps({"messages": [{"role": "user", "content": "WHO"}]}).encode()
    headers = {"Authorization": "Bearer " + api_key}
    urllib.request.urlopen(urllib.request.Request(base_url + "/chat/completions", body, headers))
"""


@pytest.mark.parametrize("shared", ["", '[env]\nname = "agent"\n'])
def test_a_mixtures_agent_is_the_one_beside_the_config(tmp_path, model_folder, monkeypatch, shared):
    for folder in (tmp_path / "working", tmp_path / "project"):
        folder.mkdir()
        (folder / "agent.py").write_text(AGENT.replace("WHO", folder.name))
    part = '[mixture.one.env]\nname = "agent"\nfunction = "agent.py:solve"'
    (tmp_path / "project/config.toml").write_text(shared + part)
    monkeypatch.chdir(tmp_path / "working")
    small = {"model.name": model_folder(), "rollout.max_new_tokens": 2}
    evaluate(load_config("../project/config.toml", small), tmp_path / "out", episodes=1)
    (episode,) = EpisodeStore.of_run(tmp_path / "out")
    assert episode.messages[0]["content"] == "project"
