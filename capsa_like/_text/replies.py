"""Reading the replies of an OpenAI-style server: each token's text, its log probability and its alternatives.

| reply | its tokens |
|---|---|
| chat, and llama.cpp's completions | `choices[].logprobs.content[]` |
| Responses | `output[].content[].logprobs[]` |
| completions | the parallel lists `choices[].logprobs.tokens`, `.token_logprobs` and `.top_logprobs` |
"""

import codecs
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import torch

from .._errors import DataError, WrongTypeError, warn
from .._kernel.decomposition import log_softmax_and_entropy
from .token_text import TokenText

_UNLISTED = -9999.0  # OpenAI's log probability for a token that is not among the likeliest 20
_MAX_UNLISTED = 1 / 21  # so its probability is at most this
_ROUNDING = 1e-6  # of a sum of probabilities in float32
_MIN_LOG_PROB = -87.0  # stands for a probability that underflowed to 0 in the server's float32
_CUT_SHORT = ("length", "max_output_tokens", "content_filter")  # reasons for which a reply ends
_ESCAPED_BYTE = re.compile(rb"\\x([0-9a-f]{2})")
_HOW_TO_ASK = (
    "Ask for them with logprobs=True and top_logprobs=5 in a chat, with include=['message.output_text.logprobs'] and "
    "top_logprobs=5 in Responses, or with logprobs=5 in completions."
)


@dataclass(frozen=True)
class Answer:
    """One choice of a reply. Each list has an item for each token."""

    model: str
    n_alternatives: int
    texts: list[TokenText]
    log_prob: list[float]
    entropy: list[float]
    """Over the listed tokens, and all the others as one outcome."""
    truncated: bool | None


def read_answers(replies: Any, n_alternatives: int | None) -> tuple[list[Answer], str]:
    """Read every choice of every reply, and describe their source. Saved files hold that text, so it is fixed."""
    is_many = isinstance(replies, Iterable) and not isinstance(replies, Mapping | str) and not _is_reply(replies)
    is_many &= not hasattr(replies, "model_dump")  # any of the client's objects iterates over its fields
    answers = []
    for number, reply in enumerate(replies if is_many else [replies]):
        if not _is_reply(reply):
            raise WrongTypeError(
                f"Reply {number} is a {type(reply).__name__} with no choices and no output. Pass whole replies, as the "
                "client's objects or as dicts, and not their choices, errors or the events of a stream."
            )
        try:
            model = str(_get(reply, "model") or "a server")
            answers += [_read_answer(model, n_alternatives, *choice) for choice in _choices(reply)]
        except (TypeError, ValueError, AttributeError) as error:
            raise DataError(f"Reply {number} cannot be read: {error}") from error
    sources = sorted({f"{answer.model} with top_logprobs={answer.n_alternatives}" for answer in answers})
    if not sources:
        raise DataError("There are no replies to read.")
    if len(sources) > 1:
        raise DataError(
            f"The scores of these replies do not compare: one is from {sources[0]}, and another from {sources[1]}. "
            "Read each model's apart. If the numbers of alternatives differ, pass the least you asked for as "
            "top_logprobs."
        )
    if rows := [row for row, answer in enumerate(answers) if math.isnan(sum(answer.log_prob))]:
        warn(
            f"The scores of {len(rows)} answers are NaN, first in row {rows[0]}. If its text is empty, the reply was "
            "cut off before its answer began. If not, a character took several tokens, and the server gave only the "
            "last one's probability, as llama.cpp does. A field with such a character is NaN too."
        )
    return answers, sources[0]


def _get(part: Any, name: str) -> Any:
    """Read a field of a dict or of the client's object. An absent one is `None`."""
    return part.get(name) if isinstance(part, (dict, Mapping)) else getattr(part, name, None)


def _is_reply(value: Any) -> bool:
    return _get(value, "choices") is not None or _get(value, "output") is not None


def _choices(reply: Any) -> Iterator[tuple[list[Any], str | None, bool | None]]:
    """Yield each answer's tokens in the form of a chat's, its text if that is given, and whether it was cut short."""
    if _get(reply, "choices") is None:
        contents = (part for item in _get(reply, "output") for part in _get(item, "content") or [])
        parts = [part for part in contents if _get(part, "type") == "output_text" and _get(part, "text")]
        lists = [_get(part, "logprobs") for part in parts]
        tokens = [token for tokens in lists for token in tokens] if all(lists) else []
        is_cut = _get(_get(reply, "incomplete_details"), "reason") in _CUT_SHORT
        yield tokens, "".join(_get(part, "text") for part in parts), is_cut
        return
    if not _get(reply, "choices"):
        raise DataError("it has no choices.")
    for choice in _get(reply, "choices"):
        logprobs, reason, text = _get(choice, "logprobs"), _get(choice, "finish_reason"), _get(choice, "text")
        if _get(choice, "delta") is not None or (text is not None and reason is None):
            raise DataError("it is a chunk of a stream. Pass the whole reply, as from stream=False.")
        tokens = _get(logprobs, "content") or _completion_tokens(logprobs)
        if (message := _get(choice, "message")) is not None:
            text = _get(message, "content") or ""
        yield tokens, text, None if reason is None else reason in _CUT_SHORT


def _completion_tokens(logprobs: Any) -> list[dict[str, Any]]:
    """Turn a completion's parallel lists into a chat's tokens."""
    texts, tokens = _get(logprobs, "tokens") or [], []
    tops = _get(logprobs, "top_logprobs") or [None] * len(texts)
    for text, log_prob, top in zip(texts, _get(logprobs, "token_logprobs") or [], tops, strict=True):
        listed = sorted((top or {}).values(), reverse=True)
        if len(listed) > 1 and listed[-1] == log_prob:  # the chosen token is listed even if it is not among the top
            listed.pop()
        tokens.append({"token": text, "logprob": log_prob, "top_logprobs": [{"logprob": value} for value in listed]})
    return tokens


def _read_answer(model: str, limit: int | None, tokens: list[Any], text: str | None, truncated: bool | None) -> Answer:
    if not tokens and text == "":
        cause = "it was cut off before its answer began" if truncated else "it is empty, a refusal or a tool call"
        raise DataError(f"{cause}, so it has no tokens to score. Leave it out.")
    if not tokens:
        raise DataError(f"it has no log-probabilities. {_HOW_TO_ASK}")
    tops = [_get(token, "top_logprobs") or [] for token in tokens]
    most_listed = max(map(len, tops))
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    texts, log_probs, outcomes = [], [], []
    for position, (token, top) in enumerate(zip(tokens, tops, strict=True)):
        log_prob, data = _get(token, "logprob"), _bytes_of(token)
        if log_prob is None or not log_prob < 1e-3:
            raise DataError(f"token {position} has the logprob {log_prob}. Leave out echo and post_sampling_probs.")
        if log_prob == 0 and most_listed and not top:
            raise DataError(
                f"token {position} has a logprob of 0 and no alternatives, which is how a server reports a drafted "
                "token that it has not scored. Turn off speculative decoding."
            )
        log_prob, probabilities = _read_probabilities(log_prob, top, limit)
        if top and data and _continues_character(_get(top[0], "bytes")) and not _continues_character(data):
            log_prob = math.nan  # the bytes are of a whole character, but the numbers of its last token
        is_last = position == len(tokens) - 1
        texts.append((decoder.decode(data, is_last), bool(decoder.getstate()[0])))
        log_probs.append(log_prob)
        outcomes.append(probabilities)
    if truncated and text == "":  # it was cut off in its reasoning, so there is no answer to trust
        log_probs = [math.nan] * len(tokens)
    n_alternatives = most_listed if limit is None else limit
    return Answer(model, n_alternatives, _within_message(texts, text), log_probs, _entropies(outcomes), truncated)


def _entropies(outcomes: list[list[float]]) -> list[float]:
    """Return the entropy of each list of probabilities. The lists may differ in length."""
    padded = torch.tensor(list(zip_longest(*outcomes, fillvalue=0.0)), dtype=torch.float64, device="cpu")
    return log_softmax_and_entropy(padded.T.log())[1].tolist()


def _bytes_of(token: Any) -> bytes:
    if (values := _get(token, "bytes")) is not None:
        return bytes(list(values))
    data = _get(token, "token").encode(errors="replace")
    if data.startswith(b"bytes:"):  # how a completion spells a part of a character
        return _ESCAPED_BYTE.sub(lambda match: bytes([int(match[1], 16)]), data.removeprefix(b"bytes:"))
    return data


def _continues_character(data: Any) -> bool:
    return bool(data) and 0x80 <= data[0] < 0xC0


def _read_probabilities(log_prob: float, top: list[Any], limit: int | None) -> tuple[float, list[float]]:
    """Return a token's log probability, and the probabilities at its position, with all unlisted tokens as one."""
    values = (_get(alternative, "logprob") for alternative in top)
    listed = sorted((value for value in values if value is not None and value > _UNLISTED), reverse=True)[:limit]
    outcomes = [math.exp(min(value, 0)) for value in listed]
    if log_prob == _UNLISTED:  # take the most that it can be
        log_prob = math.log(min(_MAX_UNLISTED, max(1 - sum(outcomes), _ROUNDING), *outcomes))
    elif not listed or log_prob < listed[-1]:
        outcomes.append(math.exp(min(log_prob, 0)))
    return min(max(log_prob, _MIN_LOG_PROB), 0), [*outcomes, max(1 - sum(outcomes), 0)]


def _within_message(texts: list[TokenText], message: str | None) -> list[TokenText]:
    """Blank the text that the server kept out of its message, such as an end token or the model's reasoning."""
    spelled = "".join(text for text, _ in texts)
    if message is None or message == spelled:
        return texts
    if message not in spelled:
        raise DataError(
            "its tokens do not spell its message, so their scores would be those of another text. Leave it out, and "
            "check that nothing edits the message or drops tokens."
        )
    start = 0 if spelled.startswith(message) else spelled.rindex(message)  # counted from the current token
    trimmed = []
    for text, is_partial in texts:
        stop = start + len(message)
        trimmed.append((text[max(start, 0) : max(stop, 0)], is_partial and start <= len(text) < stop))
        start -= len(text)
    return trimmed
