"""`explain`: the signals behind `novelty`, each under a name that a user knows. Shapes: N rows."""

import itertools
import math
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from .._core.fit import Fit
from .._core.stage import PlainPass
from .._data.batches import CollateFn, is_frame, to_array, to_tensor
from .._errors import DataError, OptionError
from .._model.early_layers import CHANNELS, COLOURS, COLUMNS, INPUT, MOMENTS, TEXTURE, LayerOutputs
from .._model.inputs import tensors_by_name
from .._runtime.torch_private import tree_leaves
from .._stages.novelty import Novelty, NoveltyState, state_and_rows
from .._stages.novelty_scale import DISTANCE, JOINT_COLUMNS, MEAN_LOG_PROB
from .._wrappers.base import Wrapper, estimator_of

_SIGNAL_NAMES = {
    DISTANCE: "features",
    MEAN_LOG_PROB: "flat prediction",
    JOINT_COLUMNS: "combination of columns",
    INPUT: "input",
    TEXTURE: "texture",
    COLOURS: "colours",
}
_POWER_LAW_START = math.log(20)  # the surprisal past which a tail falls as a power, as a column's does


def explain(
    wrapped: Wrapper, data: Any, *, batch_size: int = 128, collate_fn: CollateFn | None = None
) -> dict[str, Tensor]:
    """What is unusual about each row: the signals behind `novelty`, such as each column of a table.

    A value is −log of the chance that an in-distribution row looks as unusual in that signal, so 3 is one in 20. Values
    above that rank the signals, but are not exact chances. They do not add up to `novelty`.

    | name | what is unusual |
    |---|---|
    | a data frame's column, or else "column 0", … | that column's value |
    | "channel 0 minimum", "… maximum", "… deviation" | that statistic of a series |
    | "combination of columns" | those values together |
    | "features" | the input of the model's last layer |
    | "flat prediction" | how evenly a classifier spreads its probabilities |
    | "input", "early layer 1", … | the input of the first layer as a whole, and the results of early layers |
    | "texture", "colours" | the input's brightness, contrast and sharpness, and an image's colour channels |

    One odd value moves the other signals too, so their chances are conditional on the row's rarest value, and err on
    the side of usual. If several arguments have columns, the argument's name comes first, as in "ids column 0". A
    repeated name gets " (2)". A NaN in a column is a value like any other, but "features" is NaN if the model's are.

    Args:
        wrapped: a fitted wrapper with novelty, such as that of [`wrap`][capsa_like.wrap].
        data: the rows, in any form that `predict` takes. A frame gives its names if it reaches the model unchanged.
        batch_size: the rows in a batch, for data that is not in batches yet.
        collate_fn: makes a batch from a list of a dataset's rows, such as texts of different lengths.

    Returns:
        A dict from each signal's name to a tensor on the CPU, with one value for each row. Columns come first.

    Example:
        ```python
        corrupted = x_new[:3].clone()
        corrupted[:, 2] = -99
        signals = capsa_like.explain(wrapped, corrupted)
        print(max(signals, key=lambda name: signals[name][0]))  # column 2
        ```
    """
    estimator = estimator_of(wrapped)
    if not any(isinstance(stage, Novelty) for stage in estimator.pipeline.stages):
        raise OptionError(
            f"explain shows the signals behind novelty, and this {estimator.name} has none. Use capsa_like.wrap or "
            "NoveltyWrapper."
        )
    fit = estimator.required_fit()
    parts = []
    with torch.no_grad():
        batches = estimator.read_unlabelled(data, "data", batch_size, collate_fn)
        arguments = tensors_by_name(estimator.method.models[0], batches.preview()[0].inputs)
        frames = list(filter(is_frame, tree_leaves(data)))
        names = _unique(_signal_names(fit, arguments, frames))
        for batch in batches:
            with estimator.call_context(batch.inputs) as fit:
                for layers in PlainPass.of(estimator.method, fit)(batch.inputs):
                    parts.append(_surprisals(layers, fit).cpu())
    estimator.current_fit()  # a call on an accelerator learns of an unrecorded change one call late
    return dict(zip(names, torch.cat(parts).T.contiguous(), strict=True))


def _surprisals(layers: LayerOutputs, fit: Fit) -> Tensor:
    """Return −log of the tail chance of each column, and then of each other signal, (N, signals)."""
    state, rows = state_and_rows(layers, fit)
    others = state.scale.surprisals(state.reference.scores(rows))
    others = others[:, [signal != COLUMNS for signal in state.scale.signals]]
    others = others.minimum(_POWER_LAW_START + (others - _POWER_LAW_START).relu().log1p())
    if (histograms := state.reference.columns) is None:
        return others
    if rows.table is None:  # an input of another width than in `fit` is no table, so its columns score 0
        columns = others.new_zeros(len(others), len(histograms.lows))
    else:
        columns = histograms.surprisals(rows.table)
    # P(signal | a value as rare) ≤ P(signal) / P(a value as rare). Bonferroni's bound stands for the last chance.
    rarest = (columns.amax(1, keepdim=True) - math.log(columns.shape[1])).relu()
    return torch.cat([columns, (others - rarest).relu()], 1)


def _signal_names(fit: Fit, arguments: dict[str, Tensor], frames: list[Any]) -> list[str]:
    """Name the columns of `_surprisals`. `arguments` are the model's in the first batch."""
    state = fit.stage_state(NoveltyState)
    assert state is not None
    tables = [
        site for site in fit.sites or [] if site.summary in (COLUMNS, CHANNELS) and COLUMNS in state.scale.signals
    ]
    names: list[str] = []
    for site in tables:
        prefix = f"{site.name} " if len(tables) > 1 else ""
        if site.summary == CHANNELS:
            statistics = itertools.product(("minimum", "maximum", "deviation"), range(site.n_channels // 3))
            names += [f"{prefix}channel {index} {statistic}" for statistic, index in statistics]
            continue
        argument = arguments.get(site.name, next(iter(arguments.values())))
        columns = _take_frame_names(frames, argument, fit.columns or [])
        if len(columns) != site.n_channels:
            columns = [f"{prefix}column {index}" for index in range(site.n_channels)]
        names += columns
    depths = itertools.count(1)
    signals = [signal for signal in state.scale.signals if signal != COLUMNS]
    return names + [f"early layer {next(depths)}" if signal == MOMENTS else _SIGNAL_NAMES[signal] for signal in signals]


def _take_frame_names(frames: list[Any], argument: Tensor, training_columns: list[list[str]]) -> list[str]:
    """Remove the frame that starts with this argument's values, and return its names in the argument's order.

    Only values can tell: a `batch_fn` may reorder the columns, and another frame may hold the targets.
    """
    for index, frame in enumerate(frames):
        names, rows = list(map(str, frame.columns)), to_array(frame)[: len(argument)]
        for wanted in [columns for columns in training_columns if set(columns) <= set(names)] + [names]:
            with suppress(DataError):  # the frame holds text
                values = to_tensor(rows if wanted == names else rows[:, list(map(names.index, wanted))], "A frame")
                if values.shape == argument.shape and values.to(argument).allclose(argument, 0, 0, equal_nan=True):
                    del frames[index]
                    return wanted
    return []


def _unique(names: list[str]) -> list[str]:
    """Add a number to each name that has come before, without taking one that comes later."""
    given = set(names)
    labels: dict[str, None] = {}  # an ordered set
    for name in names:
        label, number = name, 1
        while label in labels or (number > 1 and label in given):
            number += 1
            label = f"{name} ({number})"
        labels[label] = None
    return list(labels)
