"""Text that is shaded piece by piece, for a notebook and for a terminal."""

import html
import unicodedata
from typing import Any

Pieces = list[tuple[str, float]]
"""Each has a shade from 0 to 1."""

_CONTEXT = 8  # earlier tokens, which decide whether a piece begins with a space
_LONGEST_CHARACTER = 4  # in bytes, each of which may be a token


def pieces(tokenizer: Any, tokens: list[int], shades: list[float]) -> Pieces:
    """Tokens that only make a character together are one piece, with their darkest shade."""

    def decoded(start: int, stop: int) -> str:
        return tokenizer.decode(tokens[start:stop], skip_special_tokens=True, clean_up_tokenization_spaces=False)

    found: Pieces = []
    starts = [0]
    for stop in range(1, len(tokens) + 1):
        start, context = starts[-1], starts[-_CONTEXT:][0]
        text = decoded(context, stop)[len(decoded(context, start)) :]
        if not text.endswith("\ufffd") or stop == len(tokens) or stop - start > _CONTEXT * _LONGEST_CHARACTER:
            found.append((text, max(shades[start:stop])))
            starts.append(stop)
    return [piece for piece in found if piece[0]]


class Highlight:
    """One line, or one paragraph, for each answer. `pieces` holds each answer's `(text, shade)` pairs."""

    def __init__(self, answers: list[Pieces]):
        self.pieces = answers

    @property
    def html(self) -> str:
        def span(text: str, shade: float) -> str:
            colour = f"rgba(255,110,0,{0.75 * shade:.2f})"
            return f'<span style="background:{colour}" title="{shade:.2f}">{html.escape(_visible(text))}</span>'

        paragraphs = ("".join(span(*piece) for piece in answer) for answer in self.pieces)
        # Without those classes, a notebook would set text between dollar signs as a formula.
        opening = '<p class="tex2jax_ignore mathjax_ignore" style="white-space:pre-wrap">'
        return "\n".join(f"{opening}{paragraph}</p>" for paragraph in paragraphs)

    def _repr_html_(self) -> str:
        return self.html

    def __repr__(self) -> str:
        def coloured(text: str, shade: float) -> str:
            green, blue = 255 - round(110 * shade), 255 - round(190 * shade)
            return f"\x1b[38;2;0;0;0;48;2;255;{green};{blue}m{_visible(text)}\x1b[0m"

        return "\n".join("".join(coloured(*piece) for piece in answer) for answer in self.pieces)


def _visible(text: str) -> str:
    """Control characters are spelt out, so that a model's text cannot command a terminal."""
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) == "Cc" and c not in "\n\t" else c for c in text)
