"""Score tokens while the model's own `generate` chooses them, and keep a few numbers for each.

Its public hooks show logits only after penalties, and do not say where a row stopped. So the two methods that build its
lists of logits processors and of stopping criteria are replaced, on the private copy.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import ModelError
from .._kernel.decomposition import log_softmax_and_entropy
from .._likelihoods.likelihood import IGNORED
from .._model.inputs import after_the_end, padded
from .language_model import LanguageModel

_FIRST_STEPS = 32
_ONE_TOKEN_A_STEP = ("greedy_search", "sample", "beam_search", "beam_sample")
_PLAIN = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": False}
_UNUSED = (
    *("temperature", "top_k", "top_p", "min_p", "typical_p", "length_penalty", "early_stopping"),
    *("streamer", "assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit"),
    *("output_scores", "output_logits", "output_attentions", "output_hidden_states"),
    *("logprob_threshold", "compression_ratio_threshold", "no_speech_threshold"),
)


def plain_decoding(model: LanguageModel, options: dict[str, Any]) -> dict[str, Any]:
    """The options with greedy search, one token a step, which takes the token that a run's `choose` leaves it."""
    kept = {name: value for name, value in options.items() if name not in _UNUSED}
    return kept | _PLAIN | {name: None for name in _UNUSED if model.setting(name) is not None}


@dataclass(frozen=True)
class Scored:
    """Answers under the model itself. All but the first have the real tokens in turn on axis 0."""

    answers: Tensor
    """(rows, tokens), padded with −100."""
    log_prob: Tensor
    entropy: Tensor
    states: Tensor | None
    """The decoder's, from which each token was predicted."""


class _Step(NamedTuple):
    """The C candidates of each of G groups, (G, C). A group is a row, or the beams of a prompt."""

    token: Tensor
    parent: Tensor
    """The candidate of the last step that it continues."""
    beam: Tensor
    """The row of the model's batch that predicted it."""
    done: Tensor
    log_prob: Tensor
    entropy: Tensor


class _Tape:
    """Tensors of one form for each step, in blocks that double. Small ones, kept between logits, fragment the heap."""

    def __init__(self) -> None:
        self._blocks: list[Tensor] = []
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def append(self, *values: Tensor) -> None:
        if not self._blocks:
            self._blocks = [own.new_empty(_FIRST_STEPS, *own.shape) for own in values]
        elif self._count == len(self._blocks[0]):
            self._blocks = [torch.cat([own, own]) for own in self._blocks]
        for block, own in zip(self._blocks, values, strict=True):
            block[self._count] = own
        self._count += 1

    def stacked(self) -> list[Tensor]:
        return [own[: self._count] for own in self._blocks]


class Recorder:
    def __init__(self, model: LanguageModel, *, states: bool = False):
        self._model, self._wants_states = model, states
        self.prompts: Tensor | None = None
        """The decoder's first tokens, for each group."""
        self._beams, self._follows = 1, True
        self._steps, self._states = _Tape(), _Tape()
        self._state: Tensor | None = None
        self._candidates: Tensor
        self._assistant: Any = None
        self._first_inputs: Tensor | None = None
        self._most_steps = 0

    @property
    def has_steps(self) -> bool:
        return len(self._steps) > 0

    @property
    def batch_size(self) -> int:
        """How many rows the model ran on, beams included."""
        return 0 if self.prompts is None else len(self.prompts) * self._beams

    def run(self, inputs: Any, options: dict[str, Any], choose: Callable[[Tensor], Tensor] | None = None) -> Any:
        """What `model.generate` returns. `choose(scores)` is the last logits processor."""
        self._assistant = options.get("assistant_model")
        with (
            self._listening(choose),
            self._model.watching_states(self._on_states) if self._wants_states else nullcontext(),
        ):
            return self._model.module.generate(*inputs, **options)

    @contextmanager
    def _listening(self, choose: Callable[[Tensor], Tensor] | None) -> Iterator[None]:
        core, recorder = self._model.core, self
        own_processors, own_criteria = core._get_logits_processor, core._get_stopping_criteria

        def processors(*args: Any, generation_config: Any, **kwargs: Any) -> Any:
            own = own_processors(*args, generation_config=generation_config, **kwargs)
            if getattr(generation_config, "is_assistant", False):  # under early exit, the model drafts for itself
                return own
            self._begin(generation_config, kwargs["input_ids_seq_length"], kwargs["encoder_input_ids"])
            last = [] if choose is None else [lambda _, scores: choose(scores)]
            return type(own)([self._on_logits, *own, *last]) if self._follows else own

        def criteria(*args: Any, generation_config: Any, **kwargs: Any) -> Any:
            own = own_criteria(*args, generation_config=generation_config, **kwargs)
            if getattr(generation_config, "is_assistant", False):
                return own

            class Watched(type(own)):  # type: ignore[misc]
                def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
                    done = super().__call__(input_ids, scores, **kwargs)
                    recorder._on_tokens(input_ids, done)
                    return done

            return Watched(own)

        vars(core).update(_get_logits_processor=processors, _get_stopping_criteria=criteria)
        try:
            yield
        finally:
            del vars(core)["_get_logits_processor"], vars(core)["_get_stopping_criteria"]

    def _begin(self, config: Any, start: int, inputs: Tensor) -> None:
        """A later run may try some rows again, as Whisper does at a higher temperature. Those are not followed."""
        if self._first_inputs is None:
            self._first_inputs, self._start, self._beams = inputs, start, config.num_beams or 1
            self._follows = config.get_generation_mode(self._assistant) in _ONE_TOKEN_A_STEP
        elif start == self._start and all(any(map(row.equal, self._first_inputs)) for row in inputs):
            self._follows, self._steps = False, _Tape()
        else:
            raise ModelError(
                f"{type(self._model.core).__name__}.generate decodes this input in several segments, which cannot be "
                "scored as one answer. Leave out return_timestamps, or pass force_unique_generate_call=True."
            )

    def _on_states(self, states: Tensor) -> Tensor:
        self._state = states[:, -1].clone()
        return states

    def _on_logits(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self._running, (self._log_p, self._entropy) = input_ids, log_softmax_and_entropy(scores)
        if self._state is not None:
            self._states.append(self._state.to(scores.device))
        return scores

    def _on_tokens(self, input_ids: Tensor, done: Tensor) -> None:
        self._most_steps = max(self._most_steps, input_ids.shape[1] - self._start)
        if not self._follows:
            if self.prompts is None:
                self.prompts = input_ids[:, : self._start].clone()
            return
        groups = len(self._running) // self._beams
        running, candidates = (ids[:, self._start :].unflatten(0, (groups, -1)) for ids in (self._running, input_ids))
        token = candidates[..., -1].clone()
        beam = parent = torch.zeros_like(token)
        if self._beams > 1 and self._steps:
            beam, parent = _place(candidates[..., :-1], running), _place(candidates[..., :-1], self._candidates)
        elif not self._steps:
            self.prompts = self._running[:: self._beams].clone()
        beam = beam + self._beams * torch.arange(groups, device=beam.device)[:, None]
        self._candidates = candidates
        self._steps.append(token, parent, beam, done.view_as(token), self._log_p[beam, token], self._entropy[beam])

    def prompt_length(self, sequences: Tensor) -> int:
        """Most models return the answers after the decoder's first tokens, and some without those."""
        if self.prompts is None:
            raise ModelError(
                f"{type(self._model.core).__name__}.generate ran none of transformers' own decoding loops, so its "
                "answers cannot be told from their prompts. Call model.generate, and pass the answers to score_text."
            )
        prompts = self.prompts.repeat_interleave(len(sequences) // len(self.prompts), 0)
        return self._start if sequences[:, : self._start].equal(prompts.to(sequences)) else 0

    def new_tokens(self, sequences: Tensor) -> Tensor:
        """The answers. A model that leaves out the first tokens leaves out the end token too, so that is put back."""
        start, model = self.prompt_length(sequences), self._model
        assert self.prompts is not None
        tokens = sequences[:, start:].to(self.prompts)
        if start == self._start or not model.ends:
            return tokens
        tokens = padded(tokens, [max(self._most_steps, tokens.shape[1])], model.pad)
        return tokens.masked_fill((tokens == model.pad).flip(1).cummin(1).values.flip(1), model.ends[0])

    def scored(self, tokens: Tensor) -> Scored | None:
        """Follows each answer through the candidates. `None` if the steps do not lead to these `new_tokens`."""
        if not self._steps:
            return None
        steps = _Step(*self._steps.stacked())
        tokens = padded(tokens, [len(self._steps)], [*self._model.ends, IGNORED][0])  # some models leave their end out
        groups = torch.arange(steps.token.shape[1], device=tokens.device)
        groups = groups.repeat_interleave(len(tokens) // len(groups))
        slot, slots = torch.zeros_like(groups), []
        for token, parent, wanted in zip(steps.token, steps.parent, tokens.T, strict=True):
            slot = ((token[groups] == wanted[:, None]) & (parent[groups] == slot[:, None])).int().argmax(1)
            slots.append(slot)
        times, at = torch.arange(len(slots), device=tokens.device), torch.stack(slots, 1)
        path = _Step(*(own[times, groups[:, None], at] for own in steps))
        real = ~after_the_end(path.done)
        if not (
            path.done.any(1).all()
            and (path.token == tokens)[real].all()
            and (path.parent[:, 1:] == at[:, :-1])[real[:, 1:]].all()
        ):
            return None
        states = None
        if len(self._states) == len(slots):
            states = self._states.stacked()[0][times.expand_as(real)[real], path.beam[real]]
        answers = tokens.masked_fill(~real, IGNORED)[:, : int(real.sum(1).max())]
        return Scored(answers, path.log_prob[real], path.entropy[real], states)


def _place(wanted: Tensor, among: Tensor) -> Tensor:
    """(G, C, L) and (G, K, L) -> the first of its group's K that equals each, (G, C)."""
    return (wanted[:, :, None] == among[:, None]).all(-1).int().argmax(-1)
