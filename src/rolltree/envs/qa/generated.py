"""Tasks made from a seed, for trying things out without a data set."""

import random
from typing import Any

import PIL.Image
import PIL.ImageDraw

from rolltree.envs import Task

_NAMES = ("Ana", "Ben", "Carl", "Dora", "Eva", "Finn", "Gina", "Hugo", "Ida", "Jon", "Kim", "Leo")
_THINGS = ("pens", "cups", "hats", "books", "keys", "coins", "eggs", "maps")
_COLOURS = {
    "red": (220, 30, 30),
    "green": (30, 160, 50),
    "blue": (30, 70, 220),
    "yellow": (245, 210, 20),
    "purple": (140, 40, 180),
    "black": (10, 10, 10),
}
_CORNERS = {"top left": (0, 0), "top right": (1, 0), "bottom left": (0, 1), "bottom right": (1, 1)}
_SIDE = 512


def words(seed: int) -> Task:
    """Look up one of four numbers."""
    draw = random.Random(seed)
    numbers = [str(number) for number in draw.sample(range(10, 100), 4)]
    facts = list(zip(draw.sample(_NAMES, 4), numbers, draw.sample(_THINGS, 4), strict=True))
    story = " ".join(f"{person} has {number} {thing}." for person, number, thing in facts)
    person, number, thing = draw.choice(facts)
    return _task(seed, f"{story}\nHow many {thing} does {person} have?", number, numbers)


def shapes(seed: int) -> Task:
    """Name the colour of one of four shapes, given its corner."""
    draw = random.Random(seed)
    image = PIL.Image.new("RGB", (_SIDE, _SIDE), "white")
    canvas = PIL.ImageDraw.Draw(image)
    colours = dict(zip(_CORNERS, draw.sample(list(_COLOURS), 4), strict=True))
    for corner, cell in _CORNERS.items():
        x, y = (_SIDE // 4 + index * _SIDE // 2 + draw.randint(-30, 30) for index in cell)
        circle = (x, y, draw.randint(50, 85))
        sides = draw.choice((3, 4, 60))
        canvas.regular_polygon(circle, sides, fill=_COLOURS[colours[corner]])
    corner = draw.choice(list(_CORNERS))
    question = f"What colour is the shape at the {corner}? Reply with one word."
    content = [{"type": "image", "image": image}, {"type": "text", "text": question}]
    options = [f"{colour.capitalize()}." for colour in _COLOURS]
    return _task(seed, content, colours[corner], options)


def _task(seed: int, content: Any, answer: str, options: list[str]) -> Task:
    columns = {"answer": answer, "options": options}
    return Task([{"role": "user", "content": content}], answer, columns, f"the task of seed {seed}")


GENERATORS = {"words": words, "shapes": shapes}
