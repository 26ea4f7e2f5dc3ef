"""Run MAPIE's and TorchCP's split conformal prediction at 90%, on outputs that are already computed."""

import importlib
import importlib.util
import sys

import numpy as np
import torch
from mapie.classification import SplitConformalClassifier
from mapie.regression import SplitConformalRegressor
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin


class Probabilities(ClassifierMixin, BaseEstimator):
    """A scikit-learn classifier that returns its inputs as the class probabilities."""

    def fit(self, x, y=None):
        self.classes_, self.n_features_in_ = np.arange(x.shape[1]), x.shape[1]
        return self

    def predict_proba(self, x):
        return x

    def predict(self, x):
        return x.argmax(1)


class Predictions(RegressorMixin, BaseEstimator):
    def fit(self, x, y=None):
        self.n_features_in_ = 1
        return self

    def predict(self, x):
        return x[:, 0]


def mapie_sets(logits, labels, new):
    """Return MAPIE's threshold on 1 − p, and its prediction sets for the new rows."""
    known, new = (rows.double().softmax(1).numpy() for rows in (logits, new))
    rule = SplitConformalClassifier(Probabilities().fit(known), 0.9, "lac").conformalize(known, labels.numpy())
    sets = rule.predict_set(new)[1][..., 0]
    return float(rule._mapie_classifier.quantiles_[0]), torch.from_numpy(sets)


def mapie_interval(predictions, targets):
    """Return half the width of MAPIE's interval."""
    known = predictions.double().numpy()
    rule = SplitConformalRegressor(Predictions().fit(known), 0.9).conformalize(known, targets[:, 0].double().numpy())
    return float(np.diff(rule.predict_interval(known[:1])[1][0, :, 0])[0] / 2)


def _torchcp(module):
    """Import a TorchCP module without the packages' `__init__`, which need the dependencies of graphs and trainers."""
    for name in ("torchcp", "torchcp.classification"):
        if name not in sys.modules:
            sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
    return importlib.import_module(f"torchcp.classification.{module}")


def torchcp_sets(logits, labels, new, *, by_class=False):
    predictors = _torchcp("predictor")
    kind = predictors.ClassConditionalPredictor if by_class else predictors.SplitPredictor
    rule = kind(_torchcp("score").LAC(), alpha=0.1, device="cpu")
    rule.calculate_threshold(logits.double(), labels)
    return rule.q_hat.tolist(), rule.predict_with_logits(new.double()).bool()
