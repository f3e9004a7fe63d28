"""Tasks made from a seed, for trying things out without a data set."""

import random
from typing import Any

import PIL.Image
import PIL.ImageDraw

from rolltree.envs import FIRST_HELD_OUT_SEED, Task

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
_PLACES = {
    f"{row} {column}": (x, y)
    for row, y in (("top", 128), ("bottom", 384))
    for column, x in (("left", 90), ("middle", 256), ("right", 422))
}
# Encoding an image is most of the work, so training asks many questions about a few.
_TRAINING_IMAGES = 40


def words(seed: int) -> Task:
    """Look up one of four numbers."""
    draw = random.Random(seed)
    numbers = [str(number) for number in draw.sample(range(10, 100), 4)]
    facts = list(zip(draw.sample(_NAMES, 4), numbers, draw.sample(_THINGS, 4), strict=True))
    story = " ".join(f"{person} has {number} {thing}." for person, number, thing in facts)
    person, number, thing = draw.choice(facts)
    return _task(seed, f"{story}\nHow many {thing} does {person} have?", number, numbers)


def shapes(seed: int) -> Task:
    """Name the colour of one of six shapes, given its place."""
    draw = random.Random(seed if seed >= FIRST_HELD_OUT_SEED else seed % _TRAINING_IMAGES)
    image = PIL.Image.new("RGB", (512, 512), "white")
    canvas = PIL.ImageDraw.Draw(image)
    colours = dict(zip(_PLACES, draw.sample(list(_COLOURS), len(_PLACES)), strict=True))
    for place, (x, y) in _PLACES.items():
        circle = (x + draw.randint(-12, 12), y + draw.randint(-30, 30), draw.randint(45, 68))
        canvas.regular_polygon(circle, draw.choice((3, 4, 60)), fill=_COLOURS[colours[place]])
    place = random.Random(f"question {seed}").choice(list(_PLACES))
    question = f"What colour is the shape at the {place}? Reply with one word."
    content = [{"type": "image", "image": image}, {"type": "text", "text": question}]
    options = [f"{colour.capitalize()}." for colour in _COLOURS]
    return _task(seed, content, colours[place], options)


def _task(seed: int, content: Any, answer: str, options: list[str]) -> Task:
    columns = {"answer": answer, "options": options}
    return Task([{"role": "user", "content": content}], answer, columns, f"the task of seed {seed}")


GENERATORS = {"words": words, "shapes": shapes}
