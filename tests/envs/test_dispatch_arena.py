import asyncio
import random

import pytest

from rolltree.envs import FIRST_HELD_OUT_SEED, ToolCall
from rolltree.envs.dispatch.arena import REWARDS, Dispatch

HOLD = ToolCall("hold")


def walk(seed, choose=None, prepare=lambda world: None, **options):
    """`choose(step, observation)` gives an action, or None for the greedy one."""

    async def play():
        env = Dispatch(**options)
        seen = [await env.reset(seed)]
        prepare(env._world)
        while not seen[-1].done:
            action = choose and choose(len(seen) - 1, seen[-1])
            seen.append(await env.step(action or await env.expert()))
        return env._world, seen

    return asyncio.run(play())


def count(seen, part):
    return round(sum(o.reward_breakdown.get(part, 0) for o in seen) / REWARDS[part])


def total(seen):
    return sum(observation.reward for observation in seen)


@pytest.mark.parametrize("mode", ["easy", "medium", "hard"])
def test_greedy_is_mostly_on_time_and_far_above_chance(mode):
    seeds, draw = range(FIRST_HELD_OUT_SEED, FIRST_HELD_OUT_SEED + 100), random.Random(0)
    greedy = [walk(seed, mode=mode) for seed in seeds]
    chance = [walk(seed, lambda _, o: draw.choice(o.legal_actions), mode=mode) for seed in seeds]
    on_time = sum(count(seen, "on_time") for _, seen in greedy)
    assert on_time >= 0.8 * sum(len(world.orders) for world, _ in greedy)
    assert sum(total(seen) for _, seen in greedy) > 100 + sum(total(seen) for _, seen in chance)
    parts = {part for _, seen in chance for o in seen for part in o.reward_breakdown}
    assert parts == set(REWARDS) - {"invalid_action"}
    for world, seen in chance:
        assert 2 <= len(world.couriers) <= 5
        assert 3 <= len(world.orders) <= 10
        assert 2 <= len(world.stores) <= 4
        assert count(seen, "delivery") + count(seen, "timeout") == len(world.orders)
        assert count(seen, "progress") <= len(world.orders)
        assert seen[-1].state["total_reward"] == pytest.approx(total(seen))


@pytest.mark.parametrize("seed", range(20))
def test_stopping_is_no_better_than_holding_to_the_end(seed):
    def then(action):
        return total(walk(seed, lambda step, _: action if step >= seed % 5 else None)[1])

    assert then("Bye.") <= then(HOLD) + 1e-9


def delivery_tick(plan, ready_at, placed_at=0):
    def one_order(world):
        del world.orders[1:]
        order = world.orders[0]
        order.store, order.ready_at, order.placed_at = world.stores[0], ready_at, placed_at
        world.couriers[0].place = world.stores[1]
        world.travel = dict.fromkeys(world.travel, 2)
        made.extend(plan(int(order.store)))

    made = []
    world, seen = walk(0, lambda step, _: made[step] if step < len(made) else HOLD, one_order)
    assert count(seen, "invalid_action") == 0
    return world.tick


def test_prioritizing_and_repositioning_have_an_effect():
    assign = ToolCall("assign", {"courier": 1, "order": 1})
    assert delivery_tick(lambda _: [assign], ready_at=8) == 10
    assert delivery_tick(lambda _: [assign, ToolCall("prioritize", {"order": 1})], ready_at=8) == 8

    def early(store):
        return [ToolCall("reposition", {"courier": 1, "store": store}), HOLD, assign]

    assert delivery_tick(lambda _: [HOLD, assign], ready_at=4, placed_at=4) == 8
    assert delivery_tick(early, ready_at=4, placed_at=4) == 6
