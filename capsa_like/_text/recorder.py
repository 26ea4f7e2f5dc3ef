"""Score tokens while the model's own `generate` chooses them, and keep a few numbers for each.

The public hooks of `generate` show logits only after penalties, and do not say where a row stopped. So the two methods
that build its lists of logits processors and of stopping criteria are replaced, on the private copy of the model.

Each step offers C candidates for each of G groups. In beam search a group is the beams of one prompt, and otherwise it
is one row, with one candidate. The returned answers are traced through these candidates afterwards.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import ModelError, OptionError
from .._kernel.decomposition import log_softmax_and_entropy
from .._likelihoods.likelihood import IGNORED
from .._model.inputs import after_end_token, pad_to_shape
from .constraints import ConstrainedScores, ConstraintWatcher, has_constraint
from .language_model import LanguageModel

Choose = Callable[[Tensor], Tensor]  # from a step's processed logits, (rows, vocabulary), to its tokens, (rows, 1)

_INITIAL_CAPACITY = 32  # steps
_ONE_TOKEN_MODES = ("greedy_search", "sample", "beam_search", "beam_sample")
_LIMIT_CRITERIA = ("MaxLengthCriteria", "MaxTimeCriteria")
_GREEDY_OPTIONS = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": False}
_UNUSED_IN_GREEDY_SEARCH = (
    *("temperature", "top_k", "top_p", "min_p", "typical_p", "length_penalty", "early_stopping"),
    *("streamer", "assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit"),
    *("output_scores", "output_logits", "output_attentions", "output_hidden_states"),
    *("logprob_threshold", "compression_ratio_threshold", "no_speech_threshold"),
)


@dataclass(frozen=True)
class TokenScores:
    """Answers with their scores under the bare model. P counts the real tokens of all answers, row after row."""

    answers: Tensor  # (rows, tokens), padded with −100
    log_prob: Tensor  # (P,)
    entropy: Tensor  # (P,)
    states: Tensor | None  # (P, D): the hidden state from which each token was predicted
    ended: Tensor | None = None  # (rows,): whether anything but a limit stopped the answer, if that was recorded
    constrained: ConstrainedScores | None = None


class _Step(NamedTuple):
    """The candidates of one step. Each field is (G, C)."""

    token: Tensor
    parent: Tensor  # the candidate of the previous step that it continues
    beam: Tensor  # the row of the model's batch that predicted it
    done: Tensor
    ended: Tensor  # done, and not just by the limit of tokens or time
    log_prob: Tensor
    entropy: Tensor


class Recorder:
    """Runs `generate` once, and records every step. With `states`, it records the trunk's hidden states too."""

    def __init__(self, model: LanguageModel, *, states: bool = False):
        self._model, self._records_states = model, states
        self._steps, self._states, self._constrained_steps = _StepBuffer(), _StepBuffer(), _StepBuffer()
        self._watcher: ConstraintWatcher | None = None
        self.prompts: Tensor | None = None  # the tokens that the decoder started from, for each group
        self._first_inputs: Tensor | None = None
        self._is_recording = True  # false where the steps cannot be followed, as in assisted decoding
        self._n_beams = 1
        self._longest_answer = 0
        self.last_ended: Tensor | None = None  # which rows the last step ended, where steps are not recorded
        self._state: Tensor | None = None  # the current step's hidden states
        self._candidates: Tensor  # the previous step's, (G, C, tokens so far)

    @property
    def has_steps(self) -> bool:
        return len(self._steps) > 0

    @property
    def batch_size(self) -> int:
        """How many rows the model ran on, beams included."""
        return 0 if self.prompts is None else len(self.prompts) * self._n_beams

    def run(self, args: tuple[Tensor, ...], options: dict[str, Any], choose: Choose | None = None) -> Any:
        """Return what `model.generate` does. With `choose`, that function picks each token in place of the options."""
        if choose is not None:
            options = {name: value for name, value in options.items() if name not in _UNUSED_IN_GREEDY_SEARCH}
            options |= {name: None for name in _UNUSED_IN_GREEDY_SEARCH if self._model.setting(name) is not None}
            options |= _GREEDY_OPTIONS
        self._watcher = ConstraintWatcher() if has_constraint(options) else None
        state_hook = self._model.hook_states(self._on_states) if self._records_states else nullcontext()
        with self._patch_generate(choose, options.get("assistant_model")), state_hook:
            return self._model.module.generate(*args, **options)

    @contextmanager
    def _patch_generate(self, choose: Choose | None, assistant: Any) -> Iterator[None]:
        """Make `generate` call `_on_logits` before any other logits processor, and `_on_tokens` after each step."""
        core, recorder = self._model.core, self
        get_processors, get_criteria = core._get_logits_processor, core._get_stopping_criteria

        def patched_processors(*args: Any, generation_config: Any, **kwargs: Any) -> Any:
            processors = get_processors(*args, generation_config=generation_config, **kwargs)
            if getattr(generation_config, "is_assistant", False):  # under early exit, the model drafts for itself
                return processors
            self._on_start(generation_config, assistant, kwargs["input_ids_seq_length"], kwargs["encoder_input_ids"])
            if not self._is_recording:
                return processors
            watched = processors if self._watcher is None else self._watcher.watch(processors)
            processors = type(processors)([self._on_logits, *watched])
            if choose is not None:
                processors.append(lambda _, logits: torch.full_like(logits, -torch.inf).scatter_(1, choose(logits), 0))
            return processors

        def patched_criteria(*args: Any, generation_config: Any, **kwargs: Any) -> Any:
            criteria = get_criteria(*args, generation_config=generation_config, **kwargs)
            if getattr(generation_config, "is_assistant", False):
                return criteria

            forces_end = generation_config.forced_eos_token_id is not None

            class RecordingCriteria(type(criteria)):  # type: ignore[misc]
                def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
                    ended = at_limit = input_ids.new_zeros(len(input_ids), dtype=torch.bool)
                    is_cut_off = forces_end and input_ids.shape[1] == generation_config.max_length
                    for criterion in self:
                        if is_cut_off or type(criterion).__name__ in _LIMIT_CRITERIA:
                            at_limit = at_limit | criterion(input_ids, scores, **kwargs)
                        else:
                            ended = ended | criterion(input_ids, scores, **kwargs)
                    done = ended | at_limit
                    recorder._on_tokens(input_ids, done, ended)
                    return done

            return RecordingCriteria(criteria)

        vars(core).update(_get_logits_processor=patched_processors, _get_stopping_criteria=patched_criteria)
        try:
            yield
        finally:
            del vars(core)["_get_logits_processor"], vars(core)["_get_stopping_criteria"]

    def _on_start(self, config: Any, assistant: Any, start: int, inputs: Tensor) -> None:
        """Note the start of a decoding loop. A later loop may retry some rows, as Whisper does, and ends recording."""
        if self._first_inputs is None:
            self._first_inputs = inputs
            self._start = start  # the column of the first new token
            self._n_beams = config.num_beams or 1
            self._is_recording = config.get_generation_mode(assistant) in _ONE_TOKEN_MODES
        elif start == self._start and all(any(map(row.equal, self._first_inputs)) for row in inputs):
            self._is_recording = False
            self._steps = _StepBuffer()
        else:
            raise ModelError(
                f"{self._model.name}.generate decodes this input in several segments, which cannot be "
                "scored as one answer. Leave out return_timestamps, or pass force_unique_generate_call=True."
            )
        if self._watcher is not None and not self._is_recording:
            raise OptionError(
                "Answers under prefix_allowed_tokens_fn or your own logits processor are scored step by step, which "
                "assisted decoding, prompt lookup and a temperature fallback do not allow. Leave one of them out."
            )

    def _on_states(self, states: Tensor) -> Tensor:
        self._state = states[:, -1].clone()
        return states

    def _on_logits(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        self._beam_ids = input_ids
        self._log_p, self._entropy = log_softmax_and_entropy(logits)
        if self._state is not None:
            self._states.append(self._state.to(logits.device))
        return logits

    def _on_tokens(self, input_ids: Tensor, done: Tensor, ended: Tensor) -> None:
        """Record a step, from its candidates' sequences, (G × C, tokens), and whether each of them stops here."""
        self._longest_answer = max(self._longest_answer, input_ids.shape[1] - self._start)
        if not self._is_recording:
            self.last_ended = ended
            if self.prompts is None:
                self.prompts = input_ids[:, : self._start].clone()
            return
        n_groups = len(self._beam_ids) // self._n_beams
        beams = self._beam_ids[:, self._start :].unflatten(0, (n_groups, -1))
        candidates = input_ids[:, self._start :].unflatten(0, (n_groups, -1))
        prefixes, token = candidates[..., :-1], candidates[..., -1].clone()
        beam = parent = torch.zeros_like(token)
        if not self._steps:
            self.prompts = self._beam_ids[:: self._n_beams].clone()
        elif self._n_beams > 1:
            beam, parent = _first_match(prefixes, beams), _first_match(prefixes, self._candidates)
        beam = beam + self._n_beams * torch.arange(n_groups, device=beam.device)[:, None]
        self._candidates = candidates
        stops = done.view_as(token), ended.view_as(token)
        self._steps.append(token, parent, beam, *stops, self._log_p[beam, token], self._entropy[beam])
        if self._watcher is not None:
            allowed = self._watcher.allowed
            log_p, entropy = log_softmax_and_entropy(self._log_p.masked_fill(~allowed, -torch.inf))
            self._constrained_steps.append(log_p[beam, token], entropy[beam], (allowed.sum(1) == 1)[beam])

    def prompt_length(self, sequences: Tensor) -> int:
        """Count the columns of `sequences` before the answers. Some models leave out the decoder's first tokens."""
        if self.prompts is None:
            raise ModelError(
                f"{self._model.name}.generate ran none of transformers' own decoding loops, so its "
                "answers cannot be told from their prompts. Call model.generate, and pass the answers to score_text."
            )
        prompts = self.prompts.repeat_interleave(len(sequences) // len(self.prompts), 0)
        return self._start if sequences[:, : self._start].equal(prompts.to(sequences)) else 0

    def new_tokens(self, sequences: Tensor) -> Tensor:
        """Cut the answers out. A model that leaves out the first tokens drops the end token too, which is put back."""
        start, model = self.prompt_length(sequences), self._model
        assert self.prompts is not None
        tokens = sequences[:, start:].to(self.prompts)
        if start == self._start or not model.eos_ids:
            return tokens
        tokens = pad_to_shape(tokens, [max(self._longest_answer, tokens.shape[1])], model.pad_id)
        trailing_pads = (tokens == model.pad_id).flip(1).cummin(1).values.flip(1)
        return tokens.masked_fill(trailing_pads, model.eos_ids[0])

    def trace(self, tokens: Tensor) -> TokenScores | None:
        """Follow each row of `new_tokens` through the candidates. Return `None` if the steps do not lead to them."""
        scores = self._trace(tokens)
        if self._watcher is None:
            return scores
        if scores is None or scores.constrained is None or not scores.constrained.log_prob.isfinite().all():
            raise OptionError(
                "An answer breaks its constraint, so it has no score among the allowed tokens. Either the constraint "
                "allows fewer answers than num_return_sequences, or the other options left it no token at some step. "
                "forced_eos_token_id does that at the limit of tokens: raise max_new_tokens, or set it to None."
            )
        return scores

    def _trace(self, tokens: Tensor) -> TokenScores | None:
        if not self._steps:
            return None
        steps, n_steps = _Step(*self._steps.stacked()), len(self._steps)
        eos_ids = self._model.eos_ids
        tokens = pad_to_shape(tokens, [n_steps], eos_ids[0] if eos_ids else IGNORED)  # some models leave their end out
        group = torch.arange(steps.token.shape[1], device=tokens.device)
        group = group.repeat_interleave(len(tokens) // len(group))
        picks = [torch.zeros_like(group)]
        for token, parent, wanted in zip(steps.token, steps.parent, tokens.T, strict=True):
            matches = (token[group] == wanted[:, None]) & (parent[group] == picks[-1][:, None])
            picks.append(matches.int().argmax(1))
        time, candidate = torch.arange(n_steps, device=tokens.device), torch.stack(picks[1:], 1)
        path = _Step(*(values[time, group[:, None], candidate] for values in steps))  # each (rows, steps)
        mask = ~after_end_token(path.done)
        is_connected = (path.parent[:, 1:] == candidate[:, :-1])[mask[:, 1:]].all()
        if not (path.done.any(1).all() and (path.token == tokens)[mask].all() and is_connected):
            return None
        states = None
        if len(self._states) == n_steps:
            states = self._states.stacked()[0][time.expand_as(mask)[mask], path.beam[mask]]
        answers = tokens.masked_fill(~mask, IGNORED)[:, : int(mask.sum(1).max())]
        constrained = None
        if self._watcher is not None:
            log_prob, entropy, forced = (
                values[time, group[:, None], candidate][mask] for values in self._constrained_steps.stacked()
            )
            beams = [row[real].tolist() for row, real in zip(path.beam, mask, strict=True)]
            allowed = [[self._watcher.history[step][beam] for step, beam in enumerate(row)] for row in beams]
            constrained = ConstrainedScores(log_prob, entropy, forced, allowed)
        ended = (path.ended & mask).any(1)
        return TokenScores(answers, path.log_prob[mask], path.entropy[mask], states, ended, constrained)


class _StepBuffer:
    """Stacks each step's tensors in buffers that double in size. Many small tensors would fragment the heap."""

    def __init__(self) -> None:
        self._storage: list[Tensor] = []
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def append(self, *tensors: Tensor) -> None:
        if not self._storage:
            self._storage = [tensor.new_empty(_INITIAL_CAPACITY, *tensor.shape) for tensor in tensors]
        elif self._count == len(self._storage[0]):
            self._storage = [torch.cat([buffer, buffer]) for buffer in self._storage]
        for buffer, tensor in zip(self._storage, tensors, strict=True):
            buffer[self._count] = tensor
        self._count += 1

    def stacked(self) -> list[Tensor]:
        return [buffer[: self._count] for buffer in self._storage]


def _first_match(sequences: Tensor, among: Tensor) -> Tensor:
    """For each of the sequences (G, C, tokens), return the index of its first equal in its group of `among`, (G, C)."""
    return (sequences[:, :, None] == among[:, None]).all(-1).int().argmax(-1)
