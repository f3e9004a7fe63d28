import ctypes.util
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rolltree.datasets.splits import seeded
from rolltree.envs import FIRST_HELD_OUT_SEED
from rolltree.errors import InputError
from rolltree.robot.simulators import make_metaworld, metaworld_expert

pytest.importorskip("metaworld")


def test_the_seed_of_reset_alone_places_the_goal_and_the_expert_gets_there():
    used, fresh = make_metaworld("push-v3", 1), make_metaworld("push-v3", 2)
    expert = metaworld_expert("push-v3")
    observation, _ = used.reset(seed=3)
    for _ in range(80):
        action = expert(observation)
        assert used.action_space.contains(action)
        observation, _, _, _, info = used.step(action)
    assert info["success"]
    again, _ = used.reset(seed=FIRST_HELD_OUT_SEED)
    assert again.tolist() == fresh.reset(seed=FIRST_HELD_OUT_SEED)[0].tolist()
    assert np.abs(again[-3:] - observation[-3:]).max() > 0.001


@pytest.mark.parametrize("task", ["push-v3", "window-close-v3"])
def test_episodes_that_take_turns_in_one_simulator_are_those_of_plain_meta_world(task):
    import metaworld

    plain, expert, expected = metaworld.ALL_V3_ENVIRONMENTS[task](), metaworld_expert(task), []
    plain._set_task_called, plain._partially_observable = True, False
    plain._freeze_rand_vec, plain.seeded_rand_vec = False, True
    del plain.sawyer_observation_space
    for seed in (3, 4, 3):
        plain.np_random = seeded(seed)
        expected.append(steps := [plain.reset()])
        steps += (plain.step(expert(steps[-1][0])) for _ in range(80))
    envs = [make_metaworld(task, 0) for _ in expected]
    found = [[env.reset(seed=seed)] for env, seed in zip(envs, (3, 4, 3), strict=True)]
    for _ in range(80):
        for env, steps in zip(envs, found, strict=True):
            steps.append(env.step(expert(steps[-1][0])))
    np.testing.assert_equal(found, expected)


@pytest.mark.skipif(not ctypes.util.find_library("OSMesa"), reason="libosmesa6 is not installed")
def test_frames_are_upright_and_the_same_from_any_thread():
    envs = [make_metaworld("push-v3", 0, image_size=96) for _ in range(3)]
    for env, seed in zip(envs, (5, 5, 6), strict=True):
        env.reset(seed=seed)
    with ThreadPoolExecutor(3) as threads:
        first, same, other = threads.map(lambda env: env.render().astype(int), envs)
    assert (first.shape, (first == same).all(), (first == other).all()) == (
        (96, 96, 3),
        True,
        False,
    )
    red, green, _ = np.moveaxis(first, 2, 0)
    arm, goal = np.nonzero(red > 2 * green + 30)[0], np.nonzero(green > 2 * red + 30)[0]
    assert arm.mean() < goal.mean()


def test_a_wrong_task_or_a_missing_extra_says_what_to_do(monkeypatch):
    with pytest.raises(InputError, match="Did you mean reach-v3"):
        make_metaworld("reach", 0)
    monkeypatch.setitem(sys.modules, "metaworld.policies", None)
    with pytest.raises(InputError, match=r'pip install "\.\[robot\]"'):
        metaworld_expert("reach-v3")
