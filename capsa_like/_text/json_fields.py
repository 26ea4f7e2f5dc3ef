"""The probability of each value in a JSON answer: the product over the tokens that overlap the value's text."""

import json
import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from .token_text import TokenText

_DECODER = json.JSONDecoder(parse_int=str)  # as `int` refuses very long numbers
_OPENING_FENCE = re.compile(r"```(?:json)?\s*", re.IGNORECASE)
# In valid JSON: a string, which a colon makes a key; a number or a literal; or an empty list or object.
_LEAF = re.compile(r'"(?:[^"\\]|\\.)*+"(?P<colon>\s*:)?|[\w.+-]+|\[\s*\]|\{\s*\}')


def field_probabilities(texts: list[TokenText], log_prob: list[float]) -> dict[str, float] | None:
    """Map the path of each value in an answer to its probability. Return `None` if the answer is not JSON."""
    answer = "".join(text for text, _ in texts)
    if (span := _json_span(answer)) is None:
        return None
    starts = list(accumulate((len(text) for text, _ in texts), initial=-span[0]))
    stops = [stop + is_partial for stop, (_, is_partial) in zip(starts[1:], texts, strict=True)]

    def probability(leaf: re.Match[str]) -> str:
        if leaf["colon"]:
            return leaf[0]
        return json.dumps(math.exp(sum(log_prob[bisect_right(stops, leaf.start()) : bisect_left(starts, leaf.end())])))

    # With each value replaced by its probability, `json` deals with nesting, and with escaped and repeated keys.
    return dict(_flatten(json.loads(_LEAF.sub(probability, answer[slice(*span)]))))


def _json_span(answer: str) -> tuple[int, int] | None:
    """Return where the JSON lies: it is the whole answer, or all of its first code fence."""
    candidates = [(len(answer) - len(answer.lstrip()), r"\s*\Z")]
    if fence := _OPENING_FENCE.search(answer):
        candidates.append((fence.end(), r"\s*(```|\Z)"))
    for start, ending in candidates:
        try:
            _, stop = _DECODER.raw_decode(answer, start)
        except (ValueError, RecursionError):
            continue
        if re.match(ending, answer[stop:]):
            return start, stop
    return None


def _flatten(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, float]]:
    """Yield each leaf with its path. A backslash escapes the dots of a key, so that no two paths are equal."""
    if isinstance(value, float):
        yield ".".join(path), value
        return
    for key, child in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _flatten(child, (*path, str(key).replace("\\", "\\\\").replace(".", "\\.")))
