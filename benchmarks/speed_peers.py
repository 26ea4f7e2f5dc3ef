"""Call the peers for `speed.py`. Each gets a copy of the model, as some leave hooks on it."""

import copy

import torch
from torch import nn

LAPLACE_BACKENDS = {"curvlinops": "CurvlinopsGGN", "BackPACK": "BackPackGGN", "ASDL": "AsdlGGN"}
"""The first backend is laplace-torch's default."""


def laplace_torch(model, batches, layers, backend, prior=None):
    """Fit laplace-torch's KFAC. Without a prior, it maximises the evidence."""
    import laplace

    backend = getattr(laplace.curvature, LAPLACE_BACKENDS[backend])
    fitted = laplace.Laplace(
        copy.deepcopy(model), "classification", layers, "kron", prior_precision=prior or 1.0, backend=backend
    )
    with torch.enable_grad():
        fitted.fit(batches)
        if prior is None:
            fitted.optimize_prior_precision(pred_type="glm", prior_structure="scalar")
    return fitted


@torch.enable_grad()
def curvlinops_kfac(model, batches):
    """Compute curvlinops' KFAC factors, and return a checksum of the last weight's block. No eigenvectors are found."""
    from curvlinops import KFACLinearOperator

    model = copy.deepcopy(model)
    loss, options = nn.CrossEntropyLoss(reduction="sum"), {"fisher_type": "type-2", "check_deterministic": False}
    operator = KFACLinearOperator(model, loss, list(model.parameters()), batches, **options)
    ones = [torch.zeros_like(parameter) for parameter in model.parameters()]
    ones[-2][0] = 1
    return (operator @ ones)[-2][0].sum()


@torch.enable_grad()
def backpack_kfac(model, batches):
    """Return the checksum of `curvlinops_kfac` from KFLR, which is BackPACK's KFAC with the exact loss Hessian."""
    from backpack import backpack, extend, extensions

    model, loss, sums = extend(copy.deepcopy(model)), extend(nn.CrossEntropyLoss(reduction="sum")), {}
    for x, y in batches:
        with backpack(extensions.KFLR()):
            loss(model(x), y).backward()
        for parameter in model.parameters():
            sums[parameter] = [
                factor + old for factor, old in zip(parameter.kflr, sums.get(parameter, (0, 0)), strict=False)
            ]
    results, features = sums[list(model.parameters())[-2]]
    return results[0, 0] * features.sum() / len(batches)


def baal_cached(model):
    """Return a function from inputs to 100 draws. Each call starts with an empty cache, as it does on new rows."""
    from baal.bayesian.caching_utils import LRUCacheModule, MCCachingModule
    from baal.bayesian.dropout import MCDropoutModule

    module = MCDropoutModule(MCCachingModule(copy.deepcopy(model))).eval()

    def draws(x):
        for part in module.modules():
            if isinstance(part, LRUCacheModule):
                part._memory_input = None
        return torch.stack([module(x) for _ in range(100)])

    return draws


def usual_entropy_difference(draws):
    """Return the mean probabilities and H(mean) − mean H, as they are usually written."""
    p = draws.softmax(-1)
    mean = p.mean(0)
    return mean, (p * (p + 1e-12).log()).sum(-1).mean(0) - (mean * (mean + 1e-12).log()).sum(-1)


def entropy_difference(draws):
    """Return the mean probabilities and H(mean) − mean H, in the fastest form that we found."""
    log_p = draws.log_softmax(-1)
    p = log_p.exp()
    mean = p.mean(0)
    return mean, torch.special.entr(mean).sum(-1) + (p * log_p).sum(-1).mean(0)
