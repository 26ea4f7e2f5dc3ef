"""Compare the wrappers' variance under each loss with that of models retrained on new data."""

import warnings
from collections import defaultdict

import torch
from shared import print_table
from torch import nn

from capsa_like import BootstrapWrapper, CapsaError, LaplaceWrapper, QuantileLoss

ROWS, RETRAININGS, WRAPPED = 2000, 150, 10
FEATURES = {"linear": (4, nn.Identity), "16 tanh features": (16, lambda: nn.Sequential(nn.Linear(4, 16), nn.Tanh()))}


def focal(logits, labels):
    nll = nn.functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")
    return (1 - torch.exp(-nll)) ** 2 * nll


def outliers(signal, x):
    return signal + torch.randn_like(signal) * torch.where(torch.rand_like(signal) < 0.1, 10, 1)


def uneven(signal, x):
    return signal + torch.randn_like(signal) * (x[:, :1] / 3).exp()


CASES = {  # the targets, the number of outputs, and the wrapper's options
    "5% positives, `pos_weight=19`": (
        lambda signal, x: torch.bernoulli((signal - 3.3).sigmoid()),
        1,
        {"loss": nn.BCEWithLogitsLoss(pos_weight=torch.tensor(19.0))},
    ),
    "a focal loss": (lambda signal, x: torch.bernoulli((2 * signal).sigmoid()), 1, {"loss": focal, "task": "binary"}),
    "Poisson counts": (lambda signal, x: torch.poisson((signal / 2 + 1).exp()), 1, {"loss": nn.PoissonNLLLoss()}),
    "Huber, 10% outliers": (outliers, 1, {"loss": nn.HuberLoss()}),
    "L1, 10% outliers": (outliers, 1, {"loss": nn.L1Loss()}),
    "three quantiles, uneven noise": (uneven, 3, {"loss": QuantileLoss([0.05, 0.5, 0.95])}),
}


def trained(body, width, outputs, targets, loss):
    x = torch.randn(ROWS, 4)
    y, features, head = targets(x[:, :2].sum(1, keepdim=True) * 0.6, x), body(x).detach(), nn.Linear(width, outputs)
    optimiser = torch.optim.LBFGS(head.parameters(), max_iter=150, line_search_fn="strong_wolfe")

    def closure():
        optimiser.zero_grad()
        (value := loss(head(features), y).mean()).backward()
        return value

    optimiser.step(closure)
    return nn.Sequential(body, head), x, y


def ratios(body, width, targets, outputs, options):
    new = torch.randn(200, 4)
    fits = [trained(body, width, outputs, targets, options["loss"]) for _ in range(RETRAININGS)]
    truth, claimed = torch.stack([model(new).detach() for model, _, _ in fits]).var(0), defaultdict(list)
    for name, wrapper in {"Laplace": LaplaceWrapper, "bootstrap": BootstrapWrapper}.items():
        for label, wrapper_options in {name: options, f"{name}, no `loss`": {}}.items():
            for model, x, y in fits[:WRAPPED]:
                try:
                    claimed[label].append(
                        wrapper(model, **wrapper_options).fit(x, y, progress=False).sample(new).var(0)
                    )
                except CapsaError:
                    claimed[label].append(torch.full_like(truth, torch.nan))
    medians = {label: (torch.stack(variances).mean(0) / truth).median() for label, variances in claimed.items()}
    return {label: "refused" if ratio.isnan() else f"{ratio:.2f}" for label, ratio in medians.items()}


def main():
    warnings.simplefilter("ignore")
    rows = []
    for case, (targets, outputs, options) in CASES.items():
        for model, (width, body) in FEATURES.items():
            torch.manual_seed(0)
            rows.append({"loss": case, "model": model} | ratios(body(), width, targets, outputs, options))
    print_table(rows)


if __name__ == "__main__":
    main()
