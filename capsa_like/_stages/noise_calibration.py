"""Calibration of a regression: one factor on each output's noise, or a factor that follows the features.

The log of that factor is linear in the features. Ridge Gamma regressions of squared residuals give candidates, under
several penalties and raised to several powers. Held-out rows weigh those, so that few rows leave it near a constant.

Overdispersion in counts: their variance is rate · (gain + quadratic · rate), where Poisson's is the rate.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._core.fit import Fit
from .._core.method import Method
from .._core.pipeline import Pipeline
from .._core.stage import Learner, Observed, Sets, Stage
from .._errors import OptionError
from .._likelihoods.noise import solve_noise, squared_residuals
from .._runtime import budgets
from .features import (
    FEWEST_HELD_OUT,
    Sample,
    Table,
    covariance,
    design_effect,
    folds,
    narrowed,
    require_rows,
    some,
    without_near_copies,
)
from .logit_scaling import Candidate, best_of, with_choice

_NATS = 2.0  # by which it has to win


def overdispersion(rows: Table) -> dict[str, Candidate]:
    """The candidates for rows with "targets", the rate as "noise", and "epistemic", all (P, C)."""
    ones = rows["noise"].new_ones(rows["noise"].shape[1])
    poisson = _count_losses(rows, {"gain": ones, "quadratic": 0 * ones})
    crossed = torch.empty_like(poisson)
    for fold in folds(rows["ids"]):
        crossed[fold] = _count_losses(some(rows, fold), _fitted(some(rows, ~fold)))
    return {"none": Candidate({}, poisson), "dispersion": Candidate(_fitted(rows), crossed, _NATS)}


def _count_losses(rows: Table, tensors: Table) -> Tensor:
    """The NLL of each position under a negative binomial with that variance, plus the epistemic one."""
    rate, counts = rows["noise"].clamp(min=1e-30), rows["targets"].nan_to_num()
    excess = (tensors["gain"] - 1 + tensors["quadratic"] * rate + rows["epistemic"] / rate).clamp(min=1e-8)
    shape = rate / excess
    ways = (counts + shape).lgamma() - shape.lgamma() - (counts + 1).lgamma()
    nll = (shape + counts) * excess.log1p() - counts * excess.log() - ways
    return nll.masked_fill(rows["targets"].isnan(), 0).sum(1)


def _fitted(rows: Table) -> Table:
    """Each output's two terms, by maximum likelihood under a wide prior on their logs."""
    mean_rate = rows["noise"].mean(0).clamp(min=1e-30)
    logs = mean_rate.new_zeros(2, len(mean_rate)).requires_grad_()
    optimiser = torch.optim.LBFGS([logs], max_iter=60, tolerance_change=1e-7, line_search_fn="strong_wolfe")

    def tensors() -> Table:
        linear, quadratic = logs.clamp(-20, 20).exp()
        return {"gain": 1 + linear, "quadratic": quadratic / mean_rate}

    def objective() -> Tensor:
        optimiser.zero_grad()
        value = (_count_losses(rows, tensors()).sum() + (logs / 4).square().sum() / 2) / len(rows["noise"])
        value.backward()
        return value.detach()

    optimiser.step(objective)
    return {name: tensor.detach() for name, tensor in tensors().items()}


_PENALTIES = (0.003, 0.03, 0.3, 3.0)  # for each row, on standard features
_POWERS = torch.linspace(0, 1.5, 11, dtype=torch.float64, device="cpu")
_STEPS = 20
_LARGEST_STEP = 25.0  # a squared residual counts as at most this many times its variance
_EXTREME = 0.01  # the share of rows at each end beyond which the factor stops changing
_QUIETEST = 20  # rows share the lowest factor, at least
_COMPONENTS = 128
_STANDARD_ERRORS, _TRAINING_STANDARD_ERRORS = 1.0, 2.0  # by which a candidate has to win
_MANY = 2000  # held-out positions, from which on their own part in the noise is too small to matter
_UNFAMILIAR, _FOREIGN = 5.0, 8.0  # the novelties between which a low factor rises to the mean


def factor_of(features: Tensor, tensors: Table) -> Tensor:
    """The factor on each output's noise, (P, C).

    Past the lowest value of the held-out rows nothing says that the noise goes on falling, so the factor rises again.
    """
    linear, (low, high) = (features - tensors["origin"]) @ tensors["weights"], tensors["limits"]
    factor = linear.maximum(low).minimum(high).exp()
    if "mean factor" not in tensors:  # a fit before format 6
        return factor
    return _raised(factor, tensors, 2 * (tensors["lowest"] - linear) / (high - low).clamp(min=1e-6))


def for_unfamiliar_rows(factor: Tensor, novelty: Tensor, tensors: Table) -> Tensor:
    """The factor (P, C), which a row with a high `novelty` (rows,) does not get below its mean."""
    if "mean factor" not in tensors:
        return factor
    by_row = factor.unflatten(0, (novelty.shape[0], factor.shape[0] // max(1, novelty.shape[0])))
    return _raised(by_row, tensors, (novelty[:, None, None] - _UNFAMILIAR) / (_FOREIGN - _UNFAMILIAR)).flatten(0, 1)


def _raised(factor: Tensor, tensors: Table, weight: Tensor) -> Tensor:
    return factor.maximum(weight.clamp(0, 1) * tensors["mean factor"])


class NoiseCalibrator(Learner):
    """It is judged on the held-out rows. Without labelled ones it takes the training rows, and then only widens."""

    def __init__(self, wanted: str, method: Method, inner: Sequence[Stage], fit: Fit, sets: Sets, one_a_row: bool):
        likelihood = fit.task.likelihood
        if wanted == "noise" and not likelihood.fits_noise:
            raise OptionError('method="noise" is for a model with no variance output. Use "temperature" or "auto".')
        self._wanted, self._fit, self._held_out = wanted, fit, sets.labelled_held_out
        self._one_a_row = one_a_row
        self._counts = not (likelihood.fits_noise or likelihood.predicts_noise)
        self.reads_features = likelihood.fits_noise and wanted != "temperature"
        self.reads_training = self.reads_features or self._held_out is None
        self._pipeline = Pipeline(method, tuple(stage for stage in inner if not stage.needs.data))
        most = budgets.NOISE_RESIDUALS // fit.task.n_outputs
        labelled = {False: sets.training, True: sets.held_out}.items()
        self._samples = {
            held_out: Sample(data, method.seed, budgets.RESERVOIR, min(most, budgets.SAMPLED_ROWS))
            for held_out, data in labelled
            if data and data.has_targets
        }

    def observe(self, observed: Observed, *, held_out: bool) -> None:
        (kept,), tapped = observed.keep.nonzero(as_tuple=True), observed.tapped

        def units(index: Tensor) -> Table:
            at, prediction = kept[index], tapped.outputs
            rows = {"ids": observed.ids_at(at)}
            rows |= {"features": narrowed(tapped.features[at])} if self.reads_features else {}
            rows |= {"targets": observed.targets[at]} if self._counts else {}
            if held_out or self._held_out is None:
                out = tapped.layout.flatten_output(self._pipeline.decompose(observed.batch.inputs, self._fit))
                rows, prediction = rows | {"noise": out.aleatoric[at], "epistemic": out.epistemic[at]}, out.prediction
            return rows | {"squared": squared_residuals(prediction[at], observed.targets[at])}

        if held_out in self._samples:
            self._samples[held_out].add(len(kept), min(tapped.features.shape[1], budgets.FEATURES), units)

    def learnt(self, fit: Fit) -> Fit:
        table = self._samples[held_out := self._held_out is not None].table()
        if self._held_out is not None:
            require_rows("CalibrationWrapper", table.get("ids"), self._held_out, positions=True)
        elif len(table["ids"].unique()) < FEWEST_HELD_OUT:
            return fit
        if "features" in table and self._one_a_row:
            table = without_near_copies(table)
        rows = {name: values.double() if values.is_floating_point() else values for name, values in table.items()}
        found = overdispersion(rows) if self._counts else self._candidates(rows)
        chosen = best_of(found, rows["ids"]) if self._wanted == "auto" or not held_out else self._wanted
        return with_choice(fit, found, chosen, table["noise"], held_out=held_out)

    def _candidates(self, rows: Table) -> dict[str, Candidate]:
        def one_gain(some_rows: Table) -> Table:
            return {"gain": _gain(some_rows, 1.0).clamp(min=1 if self._held_out is None else 0)}

        scaled = _cross_validated(rows, one_gain, lambda _, tensors: tensors["gain"])[0]
        if self._held_out is None:
            scaled = scaled._replace(standard_errors=_TRAINING_STANDARD_ERRORS)
        found = {"none": Candidate({}, _losses(rows, 1.0)), "temperature": scaled}
        return found | {"noise": self._following(rows)} if self.reads_features else found

    def _following(self, rows: Table) -> Candidate:
        """Candidates come from the training rows, and from the held-out ones, since a model may have memorised."""
        training = [self._samples[False].table()] if False in self._samples else []
        origin, basis = _components(torch.cat([own["features"].double() for own in (rows, *training)]))
        rows, *training = (own | {"features": (own["features"] - origin) @ basis} for own in (rows, *training))
        known = list(map(_gamma_regressions, training))

        def fitted(own: Table) -> Table:
            features = own["features"]
            crossed = features.new_empty(len(_PENALTIES), *own["squared"].shape)
            for fold in folds(own["ids"]):
                crossed[:, fold] = features[fold] @ _gamma_regressions(some(own, ~fold))
            shapes = torch.cat([*(features @ weights for weights in known), crossed])
            shares = _shares(own, shapes)[:, None]
            weights, honest = (shares * torch.cat([*known, _gamma_regressions(own)])).sum(0), (shares * shapes).sum(0)
            limits = _limits(features @ weights)
            return {"weights": weights, "limits": limits, "gain": _gain(own, honest.clamp(*limits).exp())}

        def factor(own: Table, tensors: Table) -> Tensor:
            return tensors["gain"] * factor_of(own["features"], tensors | {"origin": origin.new_zeros(())})

        found, crossed = _cross_validated(rows, fitted, factor)
        held_out_misses, fitted_misses = (_misses(rows, factors) for factors in (crossed, factor(rows, found.tensors)))
        optimism = (
            float((held_out_misses / fitted_misses).nan_to_num(1, 1).clamp(min=1)) if len(crossed) < _MANY else 1.0
        )
        linear = rows["features"] @ found.tensors["weights"]
        mean = linear.clamp(*found.tensors["limits"]).exp().mean(0)
        tensors = {"origin": origin, "weights": basis @ found.tensors["weights"], "mean factor": mean}
        return found._replace(tensors=found.tensors | tensors | {"lowest": linear.amin(0)}, optimism=optimism)


def _components(features: Tensor) -> tuple[Tensor, Tensor]:
    """The mean, and the map to the leading principal components of the standard features."""
    mean, std = features.mean(0), features.std(0)
    scale = torch.where(std > 1e-6 * features.abs().amax(0), 1 / std.clamp(min=0.1 * float(std.mean())), 0)
    return mean, scale[:, None] * torch.linalg.eigh(covariance((features - mean) * scale))[1][:, -_COMPONENTS:]


def _limits(logs: Tensor) -> Tensor:
    """Where the log factors (..., P, C) stop changing. Too small a noise costs more than too large a one."""
    low = min(0.4, max(_EXTREME, _QUIETEST / logs.shape[-2]))
    return logs.quantile(logs.new_tensor([low, 1 - _EXTREME]), -2)


def _losses(rows: Table, factor: Tensor | float) -> Tensor:
    total = rows["noise"] * factor + rows["epistemic"]
    return (rows["squared"] / total + (2 * math.pi * total).log()).nanmean(1) / 2


def _misses(rows: Table, factor: Tensor) -> Tensor:
    """The mean distance of a target, in standard deviations."""
    return (rows["squared"] / (rows["noise"] * factor + rows["epistemic"])).sqrt().nanmean()


def _gain(rows: Table, factor: Tensor | float) -> Tensor:
    """At which each output's squared residuals, divided by `total`, average 1."""
    squared, noise = rows["squared"], rows["noise"] * factor

    def misfit(gain: Tensor) -> Tensor:
        return (squared / (gain * noise + rows["epistemic"])).nanmean(0).nan_to_num(1)

    return solve_noise((squared / noise).nanmean(0).nan_to_num(1), misfit, tolerance=1e-8, least=0.1)


def _cross_validated(
    rows: Table, fitted: Callable[[Table], Table], factor: Callable[[Table, Table], Tensor]
) -> tuple[Candidate, Tensor]:
    """Also each position's factor, as the other folds give it."""
    crossed = torch.empty_like(rows["squared"])
    for fold in folds(rows["ids"]):
        crossed[fold] = factor(some(rows, fold), fitted(some(rows, ~fold)))
    return Candidate(fitted(rows), _losses(rows, crossed), standard_errors=_STANDARD_ERRORS), crossed


def _gamma_regressions(rows: Table) -> Tensor:
    """The weights of log E[r²] on the features, (penalties, D, C), by Fisher scoring, whose matrix never changes."""
    centred, squared = rows["features"] - rows["features"].mean(0), rows["squared"]
    values, basis = torch.linalg.eigh(covariance(centred))
    rotated, penalties = centred @ basis, values.new_tensor(_PENALTIES)[:, None, None]
    weights = values.new_zeros(len(_PENALTIES), len(values), squared.shape[1])
    for _ in range(_STEPS):
        ratios = squared / (rotated @ weights).clamp(-20, 20).exp()
        ratios = (ratios / ratios.nanmean(1, keepdim=True)).clamp(max=_LARGEST_STEP)
        gradient = rotated.T @ (ratios / ratios.nanmean(1, keepdim=True) - 1).nan_to_num() / len(squared)
        weights += 0.5 * (gradient - penalties * weights) / (values[:, None] + penalties)
    return basis @ weights


def _shares(rows: Table, shapes: Tensor) -> Tensor:
    """The posterior mean of the power of each candidate (K, P, C), as (K, C)."""
    shapes, powers, present = shapes.clamp(*_limits(shapes)[:, :, None]), _POWERS.to(shapes), ~rows["squared"].isnan()
    nll, excess = [], []
    for power in powers:
        total = rows["noise"] * (power * shapes).exp() + rows["epistemic"]
        ratios = rows["squared"] / total
        level = ratios.nanmean(1)
        nll.append((present.sum(0) * level.log() + (total.log() * present).sum(1)) / 2)
        excess.append((ratios / level[:, None] - 1).square().nanmean(1) / 2)
    heavy = torch.stack(excess).amin((0, 1)).clamp(min=1)  # under heavy tails, a difference in NLL means less
    heavy = heavy * design_effect(
        (rows["squared"] / rows["noise"]).sqrt().nanmean(1), rows["ids"]
    )  # and so in a series
    posterior = (-torch.stack(nll) / heavy - powers[:, None, None]).nan_to_num().flatten(0, 1).softmax(0)
    return (powers[:, None, None] * posterior.unflatten(0, (len(powers), -1))).sum(0)
