"""Finding the final answer in a reply or a worked solution."""

import re
import unicodedata
from fractions import Fraction

_NUMBER = re.compile(
    r"""
    (?P<minus>(?<![\w)])-[$€£]?)?
    (?<![\d.])(?<![A-Za-z^])
    (?P<digits>(?:[1-9]\d{0,2}(?:,\d{3}){1,30}(?!\d)|\d{1,100}(?!\d))(?:\.\d{1,100})?|\.\d{1,100})
    (?P<exponent>[eE][-+]?\d{1,2}(?!\d))?
    (?:/(?P<divisor>[1-9]\d{0,99}))?
    """,
    re.VERBOSE,
)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_LATEX_GROUPING = re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\,)(?=\d{3})")
_ANSWER_LINE = re.compile(r"^[ *#]{0,9}(?:final )?answer[ *]{0,9}:[ *]*(.+)", re.I | re.M)
_ANSWER_PHRASE = re.compile(r"answer is\b[\s:*]*([^\n]*)", re.I)


def after_reasoning(reply: str) -> str:
    """What follows the reasoning tags. Reasoning that never closes has no answer."""
    return reply.rpartition("</think>")[2].partition("<think>")[0].strip()


def marked_answer(text: str) -> str | None:
    r"""The last answer set apart by <answer> tags, a closing "####", \boxed{} or "Answer:"."""
    _, tag, rest = text.rpartition("<answer>")
    if tag:
        text = rest.partition("</answer>")[0].strip()
        return _boxed(text) or text
    # Only on the last line: elsewhere it is a Markdown heading.
    _, hashes, rest = text.rstrip().rpartition("\n")[2].rpartition("####")
    if hashes and rest.strip():
        return _boxed(rest) or rest.strip()
    lines = _ANSWER_LINE.findall(text)
    return _boxed(text) or (lines[-1].strip() if lines else None)


def numbers_in(text: str) -> list[Fraction]:
    text = _LATEX_GROUPING.sub(",", _LATEX_FRACTION.sub(r"\1/\2", text))
    text = text.replace("\u2212", "-").replace("\\$", "$")
    text = re.sub("[\uff01-\uff5e]", lambda wide: unicodedata.normalize("NFKC", wide[0]), text)
    return [
        Fraction(match["digits"].replace(",", "") + (match["exponent"] or ""))
        * (-1 if match["minus"] else 1)
        / int(match["divisor"] or 1)
        for match in _NUMBER.finditer(text)
    ]


def final_number(text: str) -> Fraction | None:
    """The number that the text gives as its answer, or else its last one."""
    for stated in (marked_answer(text), *_ANSWER_PHRASE.findall(text)[-1:]):
        sentence = re.split(r"\.\s|\s\((?=[A-Za-z])", stated or "")[0]
        if found := numbers_in(sentence.rpartition("=")[2]):
            return found[0]
    found = numbers_in(text)
    return found[-1] if found else None


def _boxed(text: str) -> str | None:
    _, command, rest = text.rpartition("\\boxed{")
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", rest if command else ""):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return rest[: brace.start()].strip()
    return None
