"""Which characters of an answer each of its tokens wrote. A token may hold only some of a character's bytes."""

from typing import Any

TokenText = tuple[str, bool]
"""The characters that a token completes, and whether it leaves a further one unfinished."""

_DECODING_CONTEXT = 8  # earlier pieces, which decide whether a piece begins with a space
_MAX_CHARACTER_BYTES = 4  # each of which may be a token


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
