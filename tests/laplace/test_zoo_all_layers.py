"""Laplace over all layers of every model in the zoo, against dense references."""

import functools

import pytest
import torch
from zoo import ZOO
from zoo_reference import dense, positions, relative_error, tolerance
from zoo_runner import on_every_case, on_every_third_case

from capsa_like import LaplaceWrapper

pytestmark = pytest.mark.slow

PRIOR, DRAWS = 2.0, 400
# Position tables, tied embeddings and the parts of a computed weight have no Kronecker form.
UNFACTORED = dict.fromkeys(["bare_parameters", "timm_vit", "tied_head", "hf_gpt2"], 1) | dict.fromkeys(
    ["weight_norm", "weight_norm_hook", "spectral_norm", "spectral_norm_hook", "lora_merged"], 2
)


def fitted(case, curvature, prior, **options):
    options |= {"layers": "all", "curvature": curvature, "prior_precision": prior}
    return LaplaceWrapper(case.model, **options, **case.options).fit(case.batches())


@on_every_case
def test_the_diagonal_has_the_dense_covariance(name, case):
    covariance = case.on_new(fitted(case, "diagonal", PRIOR).covariance)
    assert relative_error(covariance, dense(name, "all").covariance(PRIOR, "diagonal")) < tolerance(case)


@on_every_third_case(0)
def test_full_has_the_dense_covariance_within_and_between_rows(name, case):
    wrapped, reference = fitted(case, "full", PRIOR, n_samples=DRAWS), dense(name, "all")
    assert relative_error(case.on_new(wrapped.covariance), reference.covariance(PRIOR)) < tolerance(case)
    offsets = (positions(case, case.on_new(wrapped.sample), leading=1) - reference.new.outputs).flatten(1)
    joint = reference.joint(PRIOR)
    standard_error = ((joint.diag().outer(joint.diag()) + joint.square()) / DRAWS).sqrt()
    assert ((offsets.T @ offsets / DRAWS - joint).abs() <= 5.5 * standard_error + 1e-9).all()


@on_every_third_case(1)
def test_a_factored_curvature_is_near_the_full_one(name, case):
    """The data must shrink the prior in every direction, and about as much as under the full curvature."""
    reference, curvature = dense(name, "all"), ("kfac", "ekfac")[len(name) % 2]  # they take turns
    full, prior = reference.covariance(PRIOR), reference.prior_covariance() / PRIOR
    covariance = case.on_new(fitted(case, curvature, PRIOR).covariance).reshape(full.shape).double()
    slack = max(tolerance(case), 1e-5) * prior.max()
    assert torch.linalg.eigvalsh(covariance).min() > -slack and torch.linalg.eigvalsh(prior - covariance).min() > -slack
    size = [informed_variance(matrices, case.task) for matrices in (covariance, full, prior)]
    assert 1 / 4 < size[0] / size[1] < 4
    assert size[2] - size[0] > (size[2] - size[1]) / 4


@functools.partial(on_every_case, names=[name for name in ZOO if "dropout" not in name])  # which adds no parameter
def test_kfac_factors_plain_matrices_leaves_out_no_parameter_and_takes_one_pass(name, case):
    """EKFAC has the blocks and the basis of KFAC."""
    wrapped, passes = fitted(case, "kfac", 1e9), []
    parameters = dict(case.inner.named_parameters())
    lines = [line.split() for line in wrapped.summary().splitlines() if "no gradient" not in line]
    diagonal = [line[0] for line in lines if line[1] == "diagonal" and parameters[line[0]].squeeze().ndim > 1]
    assert len(diagonal) == UNFACTORED.get(name, 0), diagonal
    with case.inner.register_forward_pre_hook(lambda *_: passes.append(1)):
        case.on_new(wrapped.covariance)
        passes.clear()
        covariance = 1e9 * case.on_new(wrapped.covariance)
    assert relative_error(covariance, dense(name, "all").prior_covariance()) < max(tolerance(case), 1e-5)
    assert len(passes) == 1 or name == "lstm_packed"


def informed_variance(covariance, task):
    """The total variance, less the part that all logits share, about which data says nothing."""
    if task == "classification":
        covariance = covariance - covariance.mean(-1, keepdim=True)
    return covariance.diagonal(dim1=-2, dim2=-1).sum()
