"""What the training rows' features say of a new row's class, apart from the model's last layer.

Features are centred and scaled to unit length. The evidence is each class's log density under Gaussians with one
covariance, and the cosine to its nearest centre once the spread within classes is partly whitened away.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._features.centres import SMALLEST_GROUP, centres, first_of_each, group_size
from .._features.covariance import covariance, whitening
from .._features.sample import Table, some

_GAUSSIAN_SHRINKAGE, _COSINE_SHRINKAGE = 0.3, 0.7  # chosen on the six classifiers of benchmarks/trust.py
_LOWEST = -100.0  # log probability. A masked class has −∞


def bank_of(rows: Table) -> Table | None:
    """From "features", "labels" and "ids". `None` unless two classes have enough rows for a centre."""
    rows = some(rows, first_of_each(rows["ids"]))
    classes, counts = rows["labels"].unique(return_counts=True)
    classes = classes[counts >= SMALLEST_GROUP]
    if len(classes) < 2:
        return None
    known, origin = torch.isin(rows["labels"], classes), rows["features"].mean(0)
    unit, labels = F.normalize(rows["features"][known] - origin), torch.searchsorted(classes, rows["labels"][known])
    counts, middle = labels.bincount(), unit.mean(0)
    means = unit.new_zeros(len(classes), unit.shape[1]).index_add_(0, labels, unit) / counts[:, None]
    within = covariance(unit - means[labels])
    root, metric = (whitening(within, shrinkage).to(unit) for shrinkage in (_GAUSSIAN_SHRINKAGE, _COSINE_SHRINKAGE))
    points = F.normalize((unit - middle) @ metric)[labels.argsort(stable=True)].split(counts.tolist())
    each = [centres(own, group_size(len(unit))) for own in points]
    owners = torch.repeat_interleave(labels.new_tensor(list(map(len, each))))
    whitened = (means - middle) @ root
    gaussians = {"weights": root @ whitened.T, "biases": -whitened.square().sum(1) / 2}
    neighbours = {"metric": metric, "centres": torch.cat(each), "owners": owners}
    return {"classes": classes, "origin": origin, "middle": middle} | gaussians | neighbours


def evidence(features: Tensor, logits: Tensor, bank: Table) -> Tensor:
    """(P, C, 3): the model's own log probabilities, and the two kinds of evidence. A lone logit is two classes.

    A class that is not in the bank takes the values of the likeliest one that is, so its odds against that stay.
    """
    if lone := logits.shape[1] == 1:
        logits = F.pad(logits, (1, 0))
    unit, classes = F.normalize(features - bank["origin"]) - bank["middle"], bank["classes"]
    gaussian, cosines = unit @ bank["weights"] + bank["biases"], F.normalize(unit @ bank["metric"]) @ bank["centres"].T
    nearest = torch.full_like(gaussian, -2).scatter_reduce(1, bank["owners"].expand_as(cosines), cosines, "amax")
    if "logit scale" in bank:  # the temperature's gain, which fits before format 6 lack
        logits = logits * bank["logit scale"]
    own = logits.log_softmax(1).clamp(min=_LOWEST)[:, classes]
    terms = torch.stack([own, gaussian, nearest], -1)
    terms = terms - terms.gather(1, own.argmax(1)[:, None, None].expand(-1, 1, 3))
    if len(classes) < logits.shape[1]:
        terms = terms.new_zeros(*logits.shape, 3).index_copy(1, classes, terms)
    return terms[:, 1:] - terms[:, :1] if lone else terms
