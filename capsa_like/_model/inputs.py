"""The arguments of one call of the model, what they say about padding, and results of different lengths joined.

This includes the conventions of Hugging Face and peft, for which neither package is imported.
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

_INPUT_MASKS = ("attention_mask", "src_key_padding_mask", "key_padding_mask")  # torch's are True at the padding
_DECODER_MASKS = ("decoder_attention_mask", "tgt_key_padding_mask")
_DECODER_INPUTS = ("decoder_input_ids", "decoder_inputs_embeds", "tgt")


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
        is_flat = all(isinstance(value, Tensor) for value in values)
        return values if is_flat else [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]

    @cached_property
    def rows(self) -> int | None:
        return next((tensor.shape[0] for tensor in self.tensors if tensor.ndim), None)

    @property
    def wants_gradient(self) -> bool:
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self.tensors)

    @cached_property
    def signature(self) -> tuple[Any, ...]:
        """A key for what a dry run may depend on: everything but the values and the number of rows."""

        def describe(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                has_rows = self.has_rows(leaf)
                return has_rows, leaf.shape[1:] if has_rows else leaf.shape, leaf.dtype, leaf.device
            return leaf if isinstance(leaf, int | str) else type(leaf)

        return (*self.kwargs, *map(describe, tree_leaves((self.args, self.kwargs))))

    @property
    def stacking_key(self) -> tuple[Any, ...]:
        """A key that is equal for batches whose rows can be stacked. It also covers each argument that is no tensor."""
        leaves = (leaf for leaf in tree_leaves((self.args, self.kwargs)) if not isinstance(leaf, Tensor))
        return (*self.signature, *(leaf if isinstance(leaf, int | float | str) else id(leaf) for leaf in leaves))

    @property
    def trial_rows(self) -> list[int]:
        """Rows for testing whether the model mixes rows. One is repeated, since a model may mix only similar rows."""
        last = (self.rows or 1) - 1
        return [0, 0, min(1, last), last]

    def has_rows(self, tensor: Tensor) -> bool:
        """Return whether axis 0 of the tensor is as long as the batch."""
        return tensor.shape[:1] == (self.rows,)

    def by_name(self, names: Sequence[str]) -> dict[str, Any]:
        """Return all arguments by name, given the model's `positional_names`. Any beyond those get their number."""
        numbers = map(str, range(len(names), len(self.args)))
        return dict(zip((*names, *numbers), self.args, strict=False)) | self.kwargs

    def run(self, module: Callable[..., Any]) -> Any:
        if self.shortcut is not None:
            return self.shortcut(module, *self.args, **self.kwargs)
        return module(*self.args, **self.kwargs)

    def map(self, function: Callable[[Tensor], Any]) -> "Inputs":
        """Return the inputs with `function` applied to each tensor."""

        def apply(value: Any) -> Any:
            return function(value) if isinstance(value, Tensor) else tree_map_only(Tensor, function, value)

        kwargs = {name: apply(value) for name, value in self.kwargs.items()}
        return Inputs(tuple(map(apply, self.args)), kwargs, self.shortcut)

    def select(self, index: slice | list[int]) -> "Inputs":
        """Return these rows. A tensor without rows stays whole."""
        return self.map(lambda tensor: tensor[index] if self.has_rows(tensor) else tensor)

    def require_no_cache(self) -> None:
        """Refuse a key-value cache. Models and releases differ in what they call it, so its class counts too."""
        unnamed = [("An argument", value) for value in self.args]
        for name, value in [*self.kwargs.items(), *unnamed]:
            if type(value).__name__.endswith("Cache") or (name == "past_key_values" and value is not None):
                raise DataError(
                    f"{name} holds the state of one pass through the model, and this call makes several. "
                    "Pass the whole sequence, with use_cache=False."
                )


def positional_names(model: nn.Module) -> tuple[str, ...]:
    """Return the names of `forward`'s positional parameters. A peft model that has none passes its arguments on."""
    model = unwrap(model)
    if isinstance(model, torch.jit.ScriptModule):
        return ()
    parameters = inspect.signature(model.forward).parameters.values()
    names = tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
    base = unwrap_peft(model)
    return names if names or base is model else positional_names(base)


def tensors_by_name(model: nn.Module, inputs: Inputs) -> dict[str, Tensor]:
    """Return a call's tensors, under names that are the same whether they were passed by position or by keyword."""

    def leaves(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
        if isinstance(value, Tensor):
            yield name, value
        elif isinstance(value, Mapping | tuple | list):
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from leaves(f"{name}[{key!r}]", item)

    arguments = inputs.by_name(positional_names(model) if inputs.args else ())
    return dict(leaf for name, value in arguments.items() for leaf in leaves(name, value))


# Hugging Face


def unwrap_peft(model: Any) -> Any:
    """Return the model inside a peft model, and inside whatever `unwrap` removes."""
    model = unwrap(model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def hugging_face_config(model: nn.Module) -> Any:
    """Return a Hugging Face model's config, or `None` for any other model."""
    config = vars(unwrap_peft(model)).get("config")
    return config if hasattr(config, "model_type") else None


def is_causal(model: nn.Module) -> bool:
    return any(cls.__name__.endswith(("ForCausalLM", "LMHeadModel")) for cls in type(model).__mro__)


def after_end_token(is_end: Tensor) -> Tensor:
    """Given where the end tokens are, (rows, tokens), mark the positions that follow the first of each row."""
    return is_end.cumsum(1) > is_end.long()


class HuggingFaceConventions:
    """What a model's own `forward`, given the labels, or its `generate` would add to a batch."""

    def __init__(self, model: nn.Module, *, labelled: bool):
        self._config: Any = getattr(model, "config", None)
        self._names = positional_names(model)
        # An encoder-decoder makes its decoder's inputs from the labels, which are not passed on to it.
        self._shift = getattr(model, "prepare_decoder_input_ids_from_labels", None)
        is_seq2seq = getattr(self._config, "is_encoder_decoder", False) and getattr(model, "lm_head", None)
        if self._shift is None and is_seq2seq:
            self._shift = functools.partial(_shift_right, self._config)
        # A causal model's `forward` counts padding among the positions, where its `generate` does not.
        base = unwrap_peft(model)
        self._sets_positions = (
            labelled and is_causal(base) and "position_ids" in inspect.signature(base.forward).parameters
        )

    def apply(
        self, inputs: Inputs, targets: Tensor | None, device: torch.device, name: str
    ) -> tuple[Inputs, Tensor | None]:
        """Return the batch with its decoder's inputs and position ids. Messages call it `name`."""
        kwargs, arguments = dict(inputs.kwargs), inputs.by_name(self._names)
        if self._shift and targets is not None:
            if not {"decoder_input_ids", "decoder_inputs_embeds"} & arguments.keys():
                kwargs["decoder_input_ids"] = self._shift(targets.to(device))
            targets = _ignore_label_padding(self._config, targets)
        if self._shift and "input_ids" in kwargs and not any(key.startswith("decoder_") for key in kwargs):
            raise DataError(
                f"An encoder-decoder needs the answers too, and {name} has none. Pass labels, as "
                "tokenizer(prompts, text_target=answers) gives them."
            )
        mask: Any = arguments.get("attention_mask")
        if self._sets_positions and "position_ids" not in arguments and _is_matrix(mask) and not mask[:, 0].all():
            kwargs["position_ids"] = (mask.long().cumsum(1) - 1).clamp(min=0)
        return Inputs(inputs.args, kwargs), targets


def _ignore_label_padding(config: Any, labels: Tensor) -> Tensor:
    """Mark the pad tokens that a tokenizer has put after the end token as ignored."""
    pad, end = getattr(config, "pad_token_id", None), getattr(config, "eos_token_id", None)
    if not isinstance(pad, int) or end is None or labels.ndim != 2:
        return labels
    return labels.masked_fill((labels == pad) & after_end_token(torch.isin(labels, labels.new_tensor(end))), IGNORED)


def _shift_right(config: Any, labels: Tensor) -> Tensor:
    tokens = F.pad(labels[:, :-1], (1, 0), value=config.decoder_start_token_id)
    return tokens.masked_fill(tokens == IGNORED, config.pad_token_id)


# Token masks: (rows, tokens), and `False` at the padding


def input_token_mask(model: nn.Module, inputs: Inputs) -> Tensor | None:
    """Return the mask of a call's input, if an argument has one of the usual names."""
    arguments = _possible_masks(model, inputs)
    return next((_as_mask(name, arguments[name]) for name in _INPUT_MASKS if _is_matrix(arguments.get(name))), None)


def output_token_mask(model: nn.Module, inputs: Inputs, layout: Layout) -> Tensor | None:
    """Return the mask of a call's output, if that has a prediction for each token of a mask among the arguments."""
    has_decoder = getattr(vars(unwrap_peft(model)).get("config"), "is_encoder_decoder", False)
    return token_mask_from_arguments(_possible_masks(model, inputs), layout, has_decoder=has_decoder)


def token_mask_from_arguments(
    arguments: Mapping[str, Any], layout: Layout, *, has_decoder: bool = False
) -> Tensor | None:
    """Return `output_token_mask`, given the arguments by name. Where there is a decoder, only its mask applies."""
    has_decoder = has_decoder or any(arguments.get(name) is not None for name in _DECODER_INPUTS)
    for name in _DECODER_MASKS if has_decoder else _INPUT_MASKS:
        if _is_matrix(arguments.get(name)) and arguments[name].shape == layout.positions[:2]:
            return _as_mask(name, arguments[name])
    return None


def _is_matrix(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 2


def _as_mask(name: str, argument: Tensor) -> Tensor:
    if name.endswith("padding_mask"):
        return argument == 0
    if argument.is_floating_point():  # without a positive value, it is added to the attention scores
        return torch.where((argument > 0).any(), argument != 0, argument == 0)
    return argument != 0


def _possible_masks(model: nn.Module, inputs: Inputs) -> Mapping[str, Any]:
    """Return the arguments by name. A lone positional one cannot be a mask, which saves reading the signature."""
    return inputs.kwargs if len(inputs.args) < 2 else inputs.by_name(positional_names(model))


def padding_id(model: nn.Module) -> int | None:
    """Return the embeddings' `padding_idx`, if they agree. A Hugging Face model goes by its mask alone."""
    ids = {module.padding_idx for module in model.modules() if isinstance(module, nn.Embedding)} - {None}
    return ids.pop() if len(ids) == 1 and hugging_face_config(model) is None else None


def first_to_last(marked: Tensor) -> Tensor:
    """Mark the positions from each row's first marked one to its last, (rows, positions)."""
    count = marked.cumsum(1)
    return (count > 0) & ((count < count[:, -1:]) | marked)


def expand_mask(mask: Tensor, shape: Sequence[int]) -> Tensor:
    """Expand a mask of the first axes of `shape` over all of them."""
    return mask[(..., *[None] * (len(shape) - mask.ndim))].expand(*shape)


def with_padding_mask(
    out: UncertaintyOutput, model: nn.Module, inputs: Inputs, layout: Layout, padding: int | None = None
) -> UncertaintyOutput:
    """Return a call's result with the mask that its arguments give, or else the one that the id `padding` shows."""
    mask = output_token_mask(model, inputs, layout)
    if mask is None and padding is not None:
        ids = [tensor for tensor in inputs.tensors if tensor.dtype in (torch.int64, torch.int32) and tensor.ndim == 2]
        if len(ids) == 1 and ids[0].shape == layout.positions[:2]:
            mask = first_to_last(ids[0] != padding)  # within a row, that id may stand for an unknown token
    if mask is None:
        return out
    if out.total.ndim == len(layout.shape) and layout.axis == 1 - len(layout.shape):
        mask = expand_mask(mask[:, None], layout.shape).contiguous()  # outputs come before tokens
    return replace(out, mask=mask.to(out.total.device))


# Results of different lengths


def join_ragged(outputs: Sequence[UncertaintyOutput]) -> UncertaintyOutput:
    """Concatenate results. Shorter rows get masked zeros, on the side where the batches have their padding."""
    if outputs and likelihood_of(outputs[0]).classes_vary:
        n_classes = max(out.logits.shape[-1] for out in outputs)
        outputs = [_pad_classes(out, n_classes) for out in outputs]
    shapes = sorted({tuple(out.prediction.shape[1:]) for out in outputs})
    if len(shapes) == 1 and len({None if out.mask is None else out.mask.ndim for out in outputs}) == 1:
        return concatenate(outputs)
    class_counts = {out.prediction.numel() // max(1, out.total.numel()) for out in outputs}
    if len(set(map(len, shapes))) > 1 or len(class_counts) > 1:
        raise DataError(
            f"The rows of the output have shapes {shapes[:3]} in different batches, which differ in more than their "
            "numbers of tokens or pixels, so they cannot be joined. Call the wrapper on each batch."
        )
    ragged_axes = [
        axis for axis in range(1, outputs[0].total.ndim) if len({out.total.shape[axis] for out in outputs}) > 1
    ]
    mask_ndim = max([1 + axis for axis in ragged_axes] + [out.mask.ndim for out in outputs if out.mask is not None])
    left = any(pads_left(out.mask) for out in outputs)

    def full_mask(out: UncertaintyOutput) -> Tensor:
        mask = torch.ones((), dtype=torch.bool, device=out.total.device) if out.mask is None else out.mask
        return expand_mask(mask, out.total.shape[:mask_ndim])

    def join(*fields: Tensor) -> Tensor:
        shape = largest_shape(fields)[1:]
        return torch.cat([pad_to_shape(field, shape, 0, left=left) for field in fields])

    return replace(map_fields(join, *outputs), mask=join(*map(full_mask, outputs)), extras=joined_extras(outputs))


def pad_to_shape(tensor: Tensor, shape: Sequence[int], value: float, *, left: bool = False) -> Tensor:
    """Pad the tensor with `value` until its last axes have `shape`."""
    gaps = [wanted - size for wanted, size in zip(reversed(shape), reversed(tensor.shape), strict=False)]
    return F.pad(tensor, [side for gap in gaps for side in ((gap, 0) if left else (0, gap))], value=value)


def pads_left(mask: Tensor | None) -> bool:
    """Return whether a token mask has padding at the start of some row, and at the end of none."""
    return mask is not None and mask.ndim == 2 and bool(mask[:, -1].all() and not mask[:, 0].all())


def largest_shape(tensors: Sequence[Tensor]) -> list[int]:
    return [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]


def _pad_classes(out: UncertaintyOutput, count: int) -> UncertaintyOutput:
    fills = {"prediction": 0, "prediction_std": 0, "logits": -torch.inf}
    return with_fields(out, **{name: pad_to_shape(getattr(out, name), [count], fill) for name, fill in fills.items()})
