"""Align an answer's tokens with its text: the characters that each token wrote, and the tokens behind each JSON value.

A token may hold only some of a character's bytes. A value's probability is the product over the tokens that overlap it.
"""

import json
import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

TokenText = tuple[str, bool]
"""The characters that a token completes, and whether it leaves a further one unfinished."""

_DECODING_CONTEXT = 8  # earlier pieces, which decide whether a piece begins with a space
_MAX_CHARACTER_BYTES = 4  # each of which may be a token

_DECODER = json.JSONDecoder(parse_int=str)  # as `int` refuses very long numbers
_OPENING_FENCE = re.compile(r"```(?:json)?\s*", re.IGNORECASE)
# In valid JSON: a string, which a colon makes a key; a number or a literal; or an empty list or object.
_LEAF = re.compile(r'"(?:[^"\\]|\\.)*+"(?P<colon>\s*:)?|[\w.+-]+|\[\s*\]|\{\s*\}')


def decode_tokens(tokenizer: Any, tokens: list[int]) -> list[TokenText]:
    """Decode an answer token by token. A special token has no text."""

    def decode(start: int, stop: int) -> str:
        return tokenizer.decode(tokens[start:stop], skip_special_tokens=True, clean_up_tokenization_spaces=False)

    texts = []
    starts, n_written = [0], 0  # where the pieces of whole characters begin, and the characters so far of the last
    for stop in range(1, len(tokens) + 1):
        start, context = starts[-1], starts[-_DECODING_CONTEXT:][0]
        piece = decode(context, stop)[len(decode(context, start)) :]
        can_continue = stop < len(tokens) and stop - start <= _DECODING_CONTEXT * _MAX_CHARACTER_BYTES
        is_partial = can_continue and piece.endswith("\ufffd")
        text = (piece.rstrip("\ufffd") if is_partial else piece)[n_written:]
        texts.append((text, is_partial))
        n_written += len(text)
        if not is_partial:
            starts.append(stop)
            n_written = 0
    return texts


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
