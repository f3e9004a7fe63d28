"""The arena's scenarios: one street, with stores, couriers, and orders that come in over time."""

import itertools
import math
import random
from dataclasses import dataclass
from typing import Literal

from rolltree.envs.dispatch.rules import Courier, Order, World

Mode = Literal["easy", "medium", "hard"]
Range = tuple[int, int]

STREET = 10
BLOCKS_A_TICK = 3


@dataclass(frozen=True)
class Difficulty:
    couriers: Range
    orders: Range
    stores: Range
    ticks_between_orders: Range
    ticks_to_deliver: Range
    jams: float


DIFFICULTIES = {
    "easy": Difficulty((2, 2), (3, 4), (2, 2), (1, 5), (11, 14), 0.1),
    "medium": Difficulty((3, 4), (5, 7), (2, 3), (0, 4), (10, 13), 0.2),
    "hard": Difficulty((4, 5), (8, 10), (3, 4), (0, 3), (9, 12), 0.3),
}


def scenario(seed: int, mode: Mode, max_ticks: int | None) -> World:
    """Seeds 2n and 2n+1 differ only in what is hidden: preparation times and traffic."""
    level = DIFFICULTIES[mode]
    shown, hidden = random.Random(seed // 2), random.Random(f"hidden {seed}")
    places = [str(address) for address in range(STREET)]
    stores = shown.sample(places, shown.randint(*level.stores))
    homes = [place for place in places if place not in stores]
    couriers = [
        Courier(str(number + 1), shown.choice(stores))
        for number in range(shown.randint(*level.couriers))
    ]
    orders, tick = [], 0
    for number in range(shown.randint(*level.orders)):
        store, home = shown.choice(stores), shown.choice(homes)
        due = tick + shown.randint(*level.ticks_to_deliver)
        orders.append(Order(str(number + 1), store, home, tick + hidden.randint(2, 6), tick, due))
        tick += shown.randint(*level.ticks_between_orders)
    travel = {
        frozenset((a, b)): math.ceil(distance(a, b) / BLOCKS_A_TICK)
        + (hidden.random() < level.jams)
        for a, b in itertools.combinations(places, 2)
    }
    ticks = max_ticks or max(order.due for order in orders) + 8
    return World(couriers, orders, travel, ticks, stores=sorted(stores))


def distance(a: str, b: str) -> int:
    return abs(int(a) - int(b))
