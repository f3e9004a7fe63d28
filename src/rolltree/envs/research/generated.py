"""A small made-up world for each seed, with a question that takes three of its documents."""

import random
from dataclasses import dataclass

from rolltree.envs import FIRST_HELD_OUT_SEED

_SYLLABLES = ("ba", "do", "fen", "gar", "ka", "lin", "mo", "nor", "pa", "ris", "ta", "vel", "zo")
# The last syllable keeps every held-out name out of training.
_TRAINING_ENDS = ("an", "ek", "ia", "on", "us", "et")
_HELD_OUT_ENDS = ("ar", "im", "os", "el", "um", "ix")

# For each kind of thing: the noun for its maker, and the verb.
_WORKS = {
    "company": ("founder", "founded"),
    "novel": ("author", "written"),
    "bridge": ("designer", "designed"),
    "ship": ("builder", "built"),
    "opera": ("composer", "composed"),
}
_LIFE = {"born": "was born in", "educated": "was educated in", "buried": "is buried in"}
_FILLER = (
    "Old records from {year} mention it only in passing.",
    "A museum in {name} keeps several letters on this subject.",
    "Historians still argue about what happened after {year}.",
    "One long account appeared in a newspaper in {name}.",
    "Many papers were lost during a flood in {year}.",
    "Visitors from {name} often ask about this story.",
    "An exhibition held in {year} drew large crowds.",
    "Schoolchildren in {name} learn about it every spring.",
    "Little else is known for certain before {year}.",
    "A committee met in {name} to study these events.",
)
_WORKS_A_WORLD = 8
_FILLERS_A_DOCUMENT = 7


@dataclass(frozen=True)
class World:
    documents: list[tuple[str, str]]
    question: str
    answer: str
    supporting: list[str]


def generate(seed: int) -> World:
    draw = random.Random(seed)
    ends = _HELD_OUT_ENDS if seed >= FIRST_HELD_OUT_SEED else _TRAINING_ENDS
    every = [(a + b + end).title() for a in _SYLLABLES for b in _SYLLABLES for end in ends]
    names = iter(draw.sample(every, 400))

    def document(*facts: str) -> str:
        chosen = draw.sample(_FILLER, _FILLERS_A_DOCUMENT)
        lines = [f.format(year=draw.randint(1700, 1990), name=next(names)) for f in chosen]
        return " ".join(draw.sample([*lines, *facts], len(lines) + len(facts)))

    documents, works, places = [], [], {}
    for _ in range(_WORKS_A_WORLD):
        kind, work, maker = draw.choice(list(_WORKS)), next(names), next(names)
        works.append((kind, work, maker))
        places[maker] = {event: next(names) for event in _LIFE}
        life = [f"{maker} {_LIFE[event]} {place}." for event, place in places[maker].items()]
        documents.append((work, document(f"The {kind} {work} was {_WORKS[kind][1]} by {maker}.")))
        documents.append((maker, document(*life)))

    (kind, work, maker), (other_kind, other, other_maker) = draw.sample(works, 2)
    event = draw.choice(list(_LIFE))
    question = (
        f"Where was the {_WORKS[kind][0]} of the {kind} {work} {event}, "
        f"and who was the {_WORKS[other_kind][0]} of the {other_kind} {other}?"
    )
    answer = f"{places[maker][event]} and {other_maker}"
    return World(draw.sample(documents, len(documents)), question, answer, [work, maker, other])
