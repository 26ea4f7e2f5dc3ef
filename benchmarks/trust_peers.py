"""Run temperature scaling and pytorch-ood's detectors on a model's features and logits."""

import importlib
import importlib.util
import sys

import torch
import torch.nn.functional as F
from scipy.optimize import minimize_scalar


def temperature(logits, labels):
    best = minimize_scalar(lambda t: float(F.cross_entropy(logits / t, labels)), bounds=(0.05, 20), method="bounded")
    return best.x


@torch.enable_grad()
def temperature_and_biases(logits, labels):
    """Fit bias-corrected temperature scaling (Alexandari et al., 2020), with a standard normal prior on the biases."""
    parameters = torch.zeros(1 + logits.shape[1], requires_grad=True)
    optimiser = torch.optim.LBFGS([parameters], max_iter=200, line_search_fn="strong_wolfe")

    def calibrated(outputs):
        return outputs * parameters[0].exp() + parameters[1:]

    def objective():
        optimiser.zero_grad()
        loss = F.cross_entropy(calibrated(logits), labels) + parameters[1:].square().sum() / 2 / len(labels)
        loss.backward()
        return loss

    optimiser.step(objective)
    return calibrated


def pytorch_ood():
    """Import pytorch-ood's detectors without the package's `__init__`, which needs torchvision."""
    if "pytorch_ood" not in sys.modules:
        sys.modules["pytorch_ood"] = importlib.util.module_from_spec(importlib.util.find_spec("pytorch_ood"))
    return importlib.import_module("pytorch_ood.detector")


def detectors(head, features, labels):
    """Return functions from features to scores, by name. ViM keeps half the dimensions, and the rest use defaults."""
    ood = pytorch_ood()
    fitted = {
        "Mahalanobis": ood.Mahalanobis(None),
        "relative Mahalanobis": ood.RMD(None),
        "kNN": ood.KNN(None),
        "ViM": ood.ViM(None, head.in_features // 2, head.weight.detach(), head.bias.detach()),
        "fDBD": ood.fDBD(torch.nn.Identity(), head),
    }
    return {
        "max softmax": lambda rows: ood.MaxSoftmax(None).predict_logits(head(rows)),
        "energy": lambda rows: ood.EnergyBased(None).predict_logits(head(rows)),
    } | {name: detector.fit_features(features, labels).predict_features for name, detector in fitted.items()}


def multi_layer_mahalanobis(blocks, labels):
    """Return a function from a list of each block's features to scores. All blocks have the same weight."""
    detector = pytorch_ood().MultiMahalanobis([torch.nn.Identity()] * len(blocks))
    return detector.fit_structured(blocks, labels).predict_structured
