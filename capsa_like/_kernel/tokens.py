"""Results for the tokens that were chosen, which have no axis for the vocabulary."""

import torch
from torch import Tensor

from .output import UncertaintyOutput, map_fields, with_fields
from .terms import LOG_ZERO, statistics_dtype


def log_softmax_and_entropy(logits: Tensor) -> tuple[Tensor, Tensor]:
    """(P, C) and (P,). One draw has nothing to split, so this takes four sweeps where `from_draws` takes twenty."""
    log_p = logits.log_softmax(-1, dtype=statistics_dtype(logits.dtype))
    return log_p, log_p.exp().mul_(log_p.clamp(min=LOG_ZERO)).sum(-1).abs()


def of_one_model(log_prob: Tensor, entropy: Tensor, task: str) -> UncertaintyOutput:
    zero = torch.zeros_like(entropy)
    return UncertaintyOutput(log_prob.exp(), log_prob, entropy, entropy, zero, {"model": zero}, zero, task)


def of_chosen(out: UncertaintyOutput, tokens: Tensor) -> UncertaintyOutput:
    """From a result for one row, (1, positions, C), whose last positions predict these tokens, (P,)."""

    def chosen(field: Tensor) -> Tensor:
        own = field[0, -len(tokens) :]
        return own.gather(1, tokens[:, None])[:, 0] if own.ndim == 2 else own

    return map_fields(chosen, out)


def spread(out: UncertaintyOutput, mask: Tensor) -> UncertaintyOutput:
    """From the real tokens in turn to (rows, tokens). Padding is certain: a probability of 1, and 0 elsewhere."""
    padded = map_fields(lambda own: own.new_zeros(mask.shape).masked_scatter(mask, own), out)
    return with_fields(padded, prediction=padded.prediction.masked_fill(~mask, 1), mask=mask)
