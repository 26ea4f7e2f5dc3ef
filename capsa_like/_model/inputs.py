"""Which positions of an output are real, and results or targets of different lengths padded to one.

What the models of Hugging Face and PEFT take for granted. None of it needs those packages.

The arguments of one call of the model.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._errors import DataError
from .._kernel.layout import Layout
from .._kernel.output import UncertaintyOutput, concatenate, joined_extras, map_fields, with_fields
from .._likelihoods.likelihood import IGNORED, likelihood_of
from .._runtime.torch_private import tree_leaves, tree_map_only, unwrap


@dataclass(frozen=True)
class Inputs:
    """The arguments of one call. Rows are axis 0 of every tensor that is as long as the first."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    shortcut: Callable[..., Any] | None = None
    """`shortcut(module, *args, **kwargs)` stands for the call, for arguments that enter the model half way."""

    @cached_property
    def tensors(self) -> list[Tensor]:
        values = [*self.args, *self.kwargs.values()]
        flat = all(isinstance(value, Tensor) for value in values)
        return values if flat else [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]

    @property
    def rows(self) -> int | None:
        return next((tensor.shape[0] for tensor in self.tensors if tensor.ndim), None)

    @property
    def wants_gradient(self) -> bool:
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self.tensors)

    @cached_property
    def form(self) -> tuple[Any, ...]:
        """What a dry run may depend on: everything about the inputs but their values and their number of rows."""
        rows = self.rows

        def describe(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                batched = leaf.shape[:1] == (rows,)
                return batched, leaf.shape[batched:], leaf.dtype, leaf.device
            return leaf if isinstance(leaf, int | str) else type(leaf)

        return (*self.kwargs, *map(describe, tree_leaves((self.args, self.kwargs))))

    @property
    def kind(self) -> tuple[Any, ...]:
        """Rows can be stacked only if this is the same: the form, and every argument that is no tensor."""
        leaves = (leaf for leaf in tree_leaves((self.args, self.kwargs)) if not isinstance(leaf, Tensor))
        return (*self.form, *(leaf if isinstance(leaf, int | float | str) else id(leaf) for leaf in leaves))

    def require_no_cache(self) -> None:
        """Models and releases differ in what they call that argument, so it is also known by its class."""
        for name, value in (*self.kwargs.items(), *(("An argument", value) for value in self.args)):
            if type(value).__name__.endswith("Cache") or (name == "past_key_values" and value is not None):
                raise DataError(
                    f"{name} holds the state of one pass through the model, and this call makes several. "
                    "Pass the whole sequence, with use_cache=False."
                )

    def map(self, function: Callable[[Tensor], Any]) -> "Inputs":
        def apply(value: Any) -> Any:
            return function(value) if isinstance(value, Tensor) else tree_map_only(Tensor, function, value)

        kwargs = {name: apply(value) for name, value in self.kwargs.items()}
        return Inputs(tuple(map(apply, self.args)), kwargs, self.shortcut)

    def run(self, module: Callable[..., Any]) -> Any:
        if self.shortcut is not None:
            return self.shortcut(module, *self.args, **self.kwargs)
        return module(*self.args, **self.kwargs)

    @property
    def trial_rows(self) -> list[int]:
        """Rows that would interact if any do. A row and its copy share every group and neighbourhood."""
        last = (self.rows or 1) - 1
        return [0, 0, min(1, last), last]

    def select(self, index: slice | list[int]) -> "Inputs":
        rows = self.rows
        return self.map(lambda tensor: tensor[index] if tensor.shape[:1] == (rows,) else tensor)


def unwrap_peft(model: Any) -> Any:
    """The model inside a PEFT model, or else itself."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def is_causal(model: nn.Module) -> bool:
    return any(kind.__name__.endswith(("ForCausalLM", "LMHeadModel")) for kind in type(model).__mro__)


def after_end_token(ends: Tensor) -> Tensor:
    """Given where the end tokens are, (rows, tokens): the places that follow a row's first."""
    return ends.cumsum(1) > ends.long()


class HuggingFaceConventions:
    """What a model's own `forward`, given the labels, or its `generate` would add to a batch."""

    def __init__(self, model: nn.Module, *, labelled: bool):
        self._config: Any = getattr(model, "config", None)
        # An encoder-decoder makes its decoder's inputs from the labels, which are not passed on to it.
        self._shift = getattr(model, "prepare_decoder_input_ids_from_labels", None)
        if (
            self._shift is None
            and getattr(self._config, "is_encoder_decoder", False)
            and getattr(model, "lm_head", None)
        ):
            self._shift = functools.partial(_shifted_right, self._config)
        # A causal model's `forward` counts padding among the positions, where its `generate` does not.
        core = unwrap_peft(model)
        self._numbers_tokens = (
            labelled and is_causal(core) and "position_ids" in inspect.signature(core.forward).parameters
        )

    def applied(
        self, inputs: Inputs, targets: Tensor | None, device: torch.device, name: str
    ) -> tuple[Inputs, Tensor | None]:
        named, mask = dict(inputs.kwargs), inputs.kwargs.get("attention_mask")
        if self._shift and targets is not None:
            if not {"decoder_input_ids", "decoder_inputs_embeds"} & named.keys():
                named["decoder_input_ids"] = self._shift(targets.to(device))
            targets = _without_filling(self._config, targets)
        if self._shift and "input_ids" in named and not any(key.startswith("decoder_") for key in named):
            raise DataError(
                f"An encoder-decoder needs the answers too, and {name} has none. Pass labels, as "
                "tokenizer(prompts, text_target=answers) gives them."
            )
        if self._numbers_tokens and isinstance(mask, Tensor) and mask.ndim == 2 and not mask[:, 0].all():
            named.setdefault("position_ids", (mask.long().cumsum(1) - 1).clamp(min=0))
        return Inputs(inputs.args, named), targets


def _without_filling(config: Any, labels: Tensor) -> Tensor:
    """A tokenizer pads labels with its pad token. Those that follow the end token are no targets."""
    pad, end = getattr(config, "pad_token_id", None), getattr(config, "eos_token_id", None)
    if not isinstance(pad, int) or end is None or labels.ndim != 2:
        return labels
    return labels.masked_fill((labels == pad) & after_end_token(torch.isin(labels, labels.new_tensor(end))), IGNORED)


def _shifted_right(config: Any, labels: Tensor) -> Tensor:
    tokens = F.pad(labels[:, :-1], (1, 0), value=config.decoder_start_token_id)
    return tokens.masked_fill(tokens == IGNORED, config.pad_token_id)


_OF_THE_INPUT = ("attention_mask", "src_key_padding_mask", "key_padding_mask")  # torch's are True where one is absent
_OF_THE_DECODER = ("decoder_input_ids", "decoder_inputs_embeds", "tgt")


def input_token_mask(model: nn.Module, inputs: Inputs) -> Tensor | None:
    """(rows, tokens) of a call's input, if an argument with one of the usual names says."""
    arguments = _by_name(model, inputs)
    return next((real for name in _OF_THE_INPUT if (real := _real(name, arguments.get(name))) is not None), None)


def _real(name: str, mask: Any) -> Tensor | None:
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        return None
    if name.endswith("padding_mask"):
        return mask == 0
    return torch.where((mask > 0).any(), mask != 0, mask == 0) if mask.is_floating_point() else mask != 0


def output_token_mask(model: nn.Module, inputs: Inputs, layout: Layout) -> Tensor | None:
    return token_mask_from_arguments(_by_name(model, inputs), layout)


def token_mask_from_arguments(arguments: Mapping[str, Any], layout: Layout) -> Tensor | None:
    """(rows, tokens), from a call's arguments by name, if its output has a prediction for each token of its mask."""
    decodes = any(arguments.get(name) is not None for name in (*_OF_THE_DECODER, "decodes"))
    for name in ("decoder_attention_mask", "tgt_key_padding_mask") if decodes else _OF_THE_INPUT:
        mask = arguments.get(name)
        if isinstance(mask, Tensor) and mask.ndim == 2 and mask.shape == layout.positions[:2]:
            return _real(name, mask)
    return None


def _by_name(model: nn.Module, inputs: Inputs) -> Mapping[str, Any]:
    """A call's arguments, as far as they could say what is padding."""
    model, named = unwrap(model), inputs.kwargs
    if len(inputs.args) > 1 and not isinstance(model, torch.jit.ScriptModule):
        parameters = inspect.signature(model.forward).parameters
        named = dict(zip(parameters, inputs.args, strict=False)) | named
    decodes = getattr(vars(model).get("config"), "is_encoder_decoder", False)
    return {**named, "decodes": True} if named and decodes else named


def tensors_by_name(model: nn.Module, inputs: Inputs) -> dict[str, Tensor]:
    """A call's tensors, under names that are the same whether they were passed by position or by keyword."""
    core, names = unwrap_peft(unwrap(model)), list[str]()
    if inputs.args and not isinstance(core, torch.jit.ScriptModule):
        parameters = inspect.signature(core.forward).parameters.values()
        names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    names += map(str, range(len(names), len(inputs.args)))

    def leaves(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
        if isinstance(value, Tensor):
            yield name, value
        elif isinstance(value, Mapping | tuple | list):
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from leaves(f"{name}[{key!r}]", item)

    arguments = dict(zip(names, inputs.args, strict=False)) | inputs.kwargs
    return dict(leaf for name, value in arguments.items() for leaf in leaves(name, value))


def expand_mask(mask: Tensor, shape: Sequence[int]) -> Tensor:
    """A mask of the first axes of `shape`, over all of them."""
    return mask[(..., *[None] * (len(shape) - mask.ndim))].expand(*shape)


def padding_id(model: nn.Module) -> int | None:
    """The `padding_idx` of its embeddings, if they agree. A Hugging Face model goes by its mask alone."""
    found = {module.padding_idx for module in model.modules() if isinstance(module, nn.Embedding)} - {None}
    return found.pop() if len(found) == 1 and not hasattr(vars(unwrap(model)).get("config"), "model_type") else None


def _between_padding(inputs: Inputs, layout: Layout, padding: int) -> Tensor | None:
    """Within a row, that id may stand for an unknown token."""
    ids = [t for t in inputs.tensors if t.dtype in (torch.int64, torch.int32) and t.ndim == 2]
    if len(ids) != 1 or ids[0].shape != layout.positions[:2]:
        return None
    return between(ids[0] != padding)


def between(marked: Tensor) -> Tensor:
    """The positions from each row's first marked one to its last, (rows, positions)."""
    seen = marked.cumsum(1)
    return (seen > 0) & ((seen < seen[:, -1:]) | marked)


def with_padding_mask(
    out: UncertaintyOutput, model: nn.Module, inputs: Inputs, layout: Layout, padding: int | None = None
) -> UncertaintyOutput:
    """The result of a call, with the padding that its arguments show, or else the id `padding`."""
    real = output_token_mask(model, inputs, layout)
    real = _between_padding(inputs, layout, padding) if real is None and padding is not None else real
    if real is not None and out.total.ndim == len(layout.shape) and layout.axis == 1 - len(layout.shape):
        real = expand_mask(real[:, None], layout.shape).contiguous()  # outputs come before tokens
    return out if real is None else replace(out, mask=real.to(out.total.device))


def pad_to_shape(tensor: Tensor, shape: Sequence[int], value: float, *, left: bool = False) -> Tensor:
    """With `value` after its own, or before, until its last axes have `shape`."""
    gaps = [wanted - own for wanted, own in zip(reversed(shape), reversed(tensor.shape), strict=False)]
    return F.pad(tensor, [side for gap in gaps for side in ((gap, 0) if left else (0, gap))], value=value)


def pads_left(mask: Tensor | None) -> bool:
    return mask is not None and mask.ndim == 2 and bool(mask[:, -1].all() and not mask[:, 0].all())


def largest_shape(tensors: Sequence[Tensor]) -> list[int]:
    return [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]


def _with_classes(out: UncertaintyOutput, count: int) -> UncertaintyOutput:
    fills = {"prediction": 0, "prediction_std": 0, "logits": -torch.inf}
    return with_fields(out, **{name: pad_to_shape(getattr(out, name), [count], fill) for name, fill in fills.items()})


def join_ragged(outputs: Sequence[UncertaintyOutput]) -> UncertaintyOutput:
    """Rows that are shorter than others get zeros, on the side where the batches have their padding."""
    if outputs and likelihood_of(outputs[0]).classes_vary:
        outputs = [_with_classes(out, max(own.logits.shape[-1] for own in outputs)) for out in outputs]
    shapes = sorted({tuple(out.prediction.shape[1:]) for out in outputs})
    if len(shapes) == 1 and len({None if out.mask is None else out.mask.ndim for out in outputs}) == 1:
        return concatenate(outputs)
    classes = {out.prediction.numel() // max(1, out.total.numel()) for out in outputs}
    if len(set(map(len, shapes))) > 1 or len(classes) > 1:
        raise DataError(
            f"The rows of the output have shapes {shapes[:3]} in different batches, which differ in more than their "
            "numbers of tokens or pixels, so they cannot be joined. Call the wrapper on each batch."
        )
    room = largest_shape([out.total for out in outputs])
    varying = [axis for axis in range(1, len(room)) if any(out.total.shape[axis] != room[axis] for out in outputs)]
    axes = max([1 + axis for axis in varying] + [out.mask.ndim for out in outputs if out.mask is not None])

    left = any(pads_left(out.mask) for out in outputs)

    def mask(out: UncertaintyOutput) -> Tensor:
        own = torch.ones((), dtype=torch.bool, device=out.total.device) if out.mask is None else out.mask
        return expand_mask(own, out.total.shape[:axes])

    def join(*fields: Tensor) -> Tensor:
        shape = largest_shape(fields)[1:]
        return torch.cat([pad_to_shape(field, shape, 0, left=left) for field in fields])

    return replace(map_fields(join, *outputs), mask=join(*map(mask, outputs)), extras=joined_extras(outputs))


Conventions = HuggingFaceConventions  # RENAMED
after_the_end = after_end_token  # RENAMED
core_of = unwrap_peft  # RENAMED
largest = largest_shape  # RENAMED
padded = pad_to_shape  # RENAMED
real_inputs = input_token_mask  # RENAMED
real_outputs = output_token_mask  # RENAMED
real_tokens = token_mask_from_arguments  # RENAMED
spread_over = expand_mask  # RENAMED
with_mask = with_padding_mask  # RENAMED
