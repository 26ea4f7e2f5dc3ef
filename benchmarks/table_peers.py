"""Each peer here takes a `Split`, and returns a function from inputs to a 90% interval (lower, upper).

The peers calibrate on the validation and the calibration rows together, so they use all the rows that we do.
"""

import math

import torch
import torch.nn.functional as F

COVERAGE = 0.9
_HYPERPARAMETER_ROWS = 400


def held_out(split):
    return tuple(map(torch.cat, zip(split.validation, split.calibration, strict=True)))


def conformalised(split, predict):
    """Scale the intervals of `predict`, which gives a mean and a standard deviation, to cover the held-out rows."""
    x, y = held_out(split)
    mean, std = predict(x)
    factor = ((y - mean).abs() / std).flatten().kthvalue(math.ceil(COVERAGE * (len(y) + 1))).values

    def interval(x):
        mean, std = predict(x)
        return mean - factor * std, mean + factor * std

    return interval


def split_conformal(split):
    return conformalised(split, lambda x: (split.members[0](x), 1.0))


def ensemble(split):
    def draws(x):
        return torch.stack([member(x) for member in split.members])

    x, y = held_out(split)
    noise = (draws(x).mean(0) - y).square().mean()
    return conformalised(split, lambda x: (draws(x).mean(0), (draws(x).var(0) + noise).sqrt()))


def quantile_regression(split):
    from mapie.regression import ConformalizedQuantileRegressor
    from sklearn.ensemble import HistGradientBoostingRegressor

    trees = HistGradientBoostingRegressor(loss="quantile", quantile=0.5, random_state=0)
    (x, y), (x_held, y_held) = split.train, held_out(split)
    mapie = ConformalizedQuantileRegressor(trees, confidence_level=COVERAGE).fit(x.numpy(), y.numpy()[:, 0])
    mapie.conformalize(x_held.numpy(), y_held.numpy()[:, 0])
    return lambda x: torch.tensor(mapie.predict_interval(x.numpy())[1]).float().unbind(1)


def fit_gaussian_process(x, y, noise_std=None):
    """Fit a Gaussian process with a length scale for each column, and return a predictor of its mean and deviation."""
    x, offset, unit = x.double(), y.mean(), y.std()
    y = ((y - offset) / unit).double()
    logs = torch.cat([x.std(0).clamp(min=1e-3).log() + math.log(x.shape[1]) / 2, x.new_tensor([0.0, -2.0])])

    def kernel(a, b):
        a, b = a / logs[:-2].exp(), b / logs[:-2].exp()
        return (logs[-2] + a @ b.T - a.square().sum(1)[:, None] / 2 - b.square().sum(1) / 2).exp()

    def noise():
        return 1e-6 + (logs[-1].exp() if noise_std is None else (noise_std / unit) ** 2)

    def root(rows):
        return torch.linalg.cholesky(kernel(rows, rows) + noise() * torch.eye(len(rows)))

    optimiser = torch.optim.Adam([logs.requires_grad_()], 0.15)
    with torch.enable_grad():
        for _ in range(60):
            optimiser.zero_grad()
            factor = root(x[:_HYPERPARAMETER_ROWS])
            whitened = torch.linalg.solve_triangular(factor, y[:_HYPERPARAMETER_ROWS], upper=False)
            (whitened.square().sum() / 2 + factor.diagonal().log().sum()).backward()
            optimiser.step()
    factor = root(x).detach()
    weights = y.cholesky_solve(factor)

    @torch.no_grad()
    def predict(new):
        cross = kernel(new.double(), x)
        explained = torch.linalg.solve_triangular(factor, cross.T, upper=False).square().sum(0)
        variance = F.relu(logs[-2].exp() - explained) + noise()
        return (cross @ weights * unit + offset).float(), (variance.sqrt()[:, None] * unit).float()

    return predict


def gaussian_process(split):
    return conformalised(split, fit_gaussian_process(*split.train))


PEERS = {
    "split conformal": split_conformal,
    "MAPIE's CQR": quantile_regression,
    "ensemble of 5": ensemble,
    "Gaussian process": gaussian_process,
}
