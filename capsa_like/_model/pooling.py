"""Find one embedding for each row, (rows, D), in what a model with no head returns."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from .._errors import ModelError
from .._kernel.layout import Layout
from .inputs import Inputs, hugging_face_config, output_token_mask


def pick_embedding(result: Any, *, pooler_has_weights: bool) -> Any:
    """Return a Hugging Face output's projection, or else its pooled output, or else its last hidden state.

    A pooler with weights is passed over, since many checkpoints lack them or never trained them.
    """
    if not isinstance(result, Mapping):
        return result
    names = [name for name in result if str(name).endswith(("_embeds", "_embedding"))]
    if not names and "logits" in result:
        raise ModelError(
            'The model returned logits, so it has a head, and task="embedding" is for a model without one. Leave task '
            "out, wrap its base_model, or pass output_fn to pick the embedding."
        )
    if len(names) > 1:
        raise ModelError(f"The model returned several embeddings, {names}. Pass output_fn to pick one.")
    names += ["last_hidden_state"] if pooler_has_weights else ["pooler_output", "last_hidden_state"]
    return next((result[name] for name in names if result.get(name) is not None), result)


def pooled(output: Tensor, model: nn.Module, inputs: Inputs) -> Tensor:
    """Average an output over its real tokens. Refuse one whose positions or padding are unknown."""
    if output.ndim == 3 and (mask := output_token_mask(model, inputs, Layout(tuple(output.shape), -1))) is not None:
        mask = mask[..., None].to(output.device)
        return output.where(mask, 0).sum(1) / mask.sum(1).clamp(min=1)
    if output.ndim > 1 and all(size == 1 for size in output.shape[2:]):
        output = output.flatten(1)
    # A Hugging Face model puts its tokens on axis 1, and without a mask it takes all of them for real.
    has_mask = any(tensor.ndim == 2 and not tensor.is_floating_point() for tensor in inputs.tensors[1:])
    if output.ndim == 3 and hugging_face_config(model) is not None and not has_mask:
        return output.mean(1)
    if output.ndim != 2 or output.shape[1] < 2:
        raise ModelError(
            f'task="embedding" needs a vector for each row, but the model returned shape {tuple(output.shape)}. Tokens '
            "on axis 1 are averaged if an argument named attention_mask or src_key_padding_mask marks each of them. "
            "Otherwise pool with output_fn, such as output_fn=lambda out: out[:, 0]."
        )
    return output
