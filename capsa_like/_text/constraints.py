"""Constrained decoding: find the tokens that a constraint allows at each step, and restrict a distribution to them.

A constraint is `prefix_allowed_tokens_fn`, or a logits processor that is not transformers' own. It may keep a state, so
it is only watched while `generate` calls it. Among the allowed tokens A, token k has the probability pₖ / Σ_A p.
"""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.fit import Fit
from .._core.pipeline import Pipeline
from .._core.predictive import Chunk, Draws
from .._core.stage import Readings, Stage
from .._errors import ModelError

Processor = Callable[[Tensor, Tensor], Tensor]  # from the ids so far and a step's logits to new logits
TokenSet = bytes  # one bit for each token of the vocabulary
Allowed = list[list[TokenSet]]  # for each token of each answer

_RULED_OUT = -1e8  # a logit below this stands for −inf, whatever the other logits are
_STAND_IN = -1e3  # has probability 0 like −inf, but a mask of −1e4 still lowers it by more than a temperature does
_UNDERFLOW = 104  # a logit this far below the highest has probability 0 in float32
_MAX_SCALE = 5  # a processor may widen the gaps between logits by this factor, as a temperature does, and mask nothing
_FORCING_PROCESSORS = ("ForcedBOSTokenLogitsProcessor", "ForcedEOSTokenLogitsProcessor")


@dataclass(frozen=True)
class ConstrainedScores:
    """The bare model's scores among the allowed tokens. P counts the real tokens of all answers, row after row."""

    log_prob: Tensor  # (P,)
    entropy: Tensor  # (P,)
    forced: Tensor  # (P,): whether no other token was allowed
    allowed: Allowed


def has_constraint(options: Mapping[str, Any]) -> bool:
    """Return whether these keywords of `generate` hold a constraint."""
    processors = options.get("logits_processor") or ()
    return options.get("prefix_allowed_tokens_fn") is not None or any(map(_is_constraint, processors))


def _is_constraint(processor: Processor) -> bool:
    return _transformers_class(processor) in (None, "PrefixConstrainedLogitsProcessor")


def _transformers_class(processor: Processor) -> str | None:
    """Name the class of transformers whose code this processor runs, if any."""
    call = type(processor).__call__
    if str(getattr(call, "__module__", None)).startswith("transformers."):
        return call.__qualname__.split(".")[0]
    return None


class ConstraintWatcher:
    """Follows the constraints of one run of `generate`, and keeps the tokens that they allowed."""

    def __init__(self) -> None:
        self.allowed: Tensor  # in the current step, (rows, vocabulary)
        self.history: list[list[TokenSet]] = []  # for each row of each finished step
        self._distinct: dict[TokenSet, TokenSet] = {}  # a grammar's sets repeat, so each is held once

    def watch(self, processors: Sequence[Processor]) -> list[Processor]:
        """Return processors that act like these, and leave `allowed` behind. A forced first or last token counts."""
        watched: list[Processor] = [self._start_step]
        for processor in processors:
            name = _transformers_class(processor)
            if name == "PrefixConstrainedLogitsProcessor":
                watched.append(functools.partial(self._call_prefix_processor, processor))
            elif name is None or name in _FORCING_PROCESSORS:
                watched.append(functools.partial(self._call_processor, processor))
            else:
                watched.append(processor)
        return [*watched, self._finish_step]

    def _start_step(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        self.allowed = torch.ones_like(logits, dtype=torch.bool)
        return logits

    def _call_prefix_processor(self, processor: Any, input_ids: Tensor, logits: Tensor) -> Tensor:
        """Note the lists of tokens that the user's function returns, for one row after another."""
        listed = torch.zeros_like(self.allowed)
        rows, watched = iter(listed), copy.copy(processor)

        def allowed_tokens(prompt: int, ids: Tensor) -> Any:
            tokens = processor._prefix_allowed_tokens_fn(prompt, ids)
            next(rows)[tokens,] = True
            return tokens

        watched._prefix_allowed_tokens_fn = allowed_tokens
        logits = watched(input_ids, logits)
        self.allowed &= listed
        return logits

    def _call_processor(self, processor: Processor, input_ids: Tensor, logits: Tensor) -> Tensor:
        """See which logits it lowers to probability 0. Those that top-k or the like removed are finite for the call."""
        removed = self.allowed & (logits < _RULED_OUT)
        finite = logits.masked_fill(removed, _STAND_IN)
        gap = (finite.amax(1, keepdim=True) - finite).masked_fill(~self.allowed, 0)  # an earlier mask earns no margin
        processed = processor(input_ids, finite)
        lowest_allowed = processed.amax(1, keepdim=True) - _UNDERFLOW - _MAX_SCALE * gap
        self.allowed = processed >= lowest_allowed.clamp(min=_RULED_OUT)
        still_removed = removed & (processed < _STAND_IN / 100)  # it may have scaled them
        return torch.where(still_removed, logits, processed)

    def _finish_step(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        sets = map(bytes, np.packbits(self.allowed.numpy(force=True), axis=1))
        self.history.append([self._distinct.setdefault(tokens, tokens) for tokens in sets])
        return logits


def as_mask(sets: Sequence[TokenSet | None], logits: Tensor) -> Tensor:
    """Unpack P sets to a mask (P, C) for these logits. `None` allows every token."""
    size = logits.shape[-1]
    everything = b"\xff" * ((size + 7) // 8)
    packed = np.frombuffer(b"".join(tokens or everything for tokens in sets), np.uint8).reshape(len(sets), -1)
    return torch.from_numpy(np.unpackbits(packed, axis=1, count=size)).to(logits.device, torch.bool)


def at_positions(sets: list[TokenSet], positions: Tensor) -> list[TokenSet | None]:
    """Spread the sets over the marked positions of a pass, and put `None` at the others."""
    remaining = iter(sets)
    return [next(remaining) if marked else None for marked in positions.flatten().tolist()] if sets else []


def restricted(pipeline: Pipeline, allowed: Sequence[TokenSet | None]) -> Pipeline:
    """Return the pipeline for a call whose positions allow these tokens. Without any, it stays as it is."""
    return replace(pipeline, stages=(*pipeline.stages, _Restriction(allowed))) if allowed else pipeline


def sets_of_rows(allowed: Allowed | None, rows: Iterable[int]) -> list[TokenSet]:
    """Return the sets of these answers' tokens, row after row. There are none without a constraint."""
    return [] if allowed is None else [tokens for row in rows for tokens in allowed[row]]


@dataclass(frozen=True)
class _Restriction(Stage):
    """Restricts each of a wrapper's draws to the allowed tokens, before its uncertainty is split."""

    allowed: Sequence[TokenSet | None]  # for each position of the call

    def transform(self, chunk: Chunk, start: int, readings: Readings, fit: Fit) -> Chunk:
        stop = start + chunk.outputs.shape[-2]
        if stop > len(self.allowed):
            raise ModelError(
                "The model gives logits for more positions than it has tokens, as under prompt tuning, so a wrapper "
                "cannot tell to which of them a constraint applies. Pass the bare model."
            )
        mask = as_mask(self.allowed[start:stop], chunk.outputs)
        outputs = chunk.outputs.masked_fill(~mask, -torch.inf)
        if isinstance(chunk, Draws):
            return replace(chunk, outputs=outputs)
        uncertain = mask & (mask.sum(1, keepdim=True) > 1)
        return replace(chunk, outputs=outputs, covariance=chunk.covariance.scaled(uncertain.to(outputs.dtype)))
