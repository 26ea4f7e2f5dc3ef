"""Laplace and the bootstrap on the last layer of every model in the zoo, against dense references."""

import pytest
import torch
import torch.nn.functional as F
from zoo_case import TRAINING_ROWS
from zoo_reference import dense, labels, positions, relative_error, tolerance
from zoo_runner import on_every_case, on_every_third_case

from capsa_like import BootstrapWrapper, LaplaceWrapper
from capsa_like._runtime.randomness import example_weights, generator

PRIOR = 2.0


@pytest.mark.slow
@on_every_case
def test_full_laplace_has_the_dense_covariance(name, case):
    wrapped = LaplaceWrapper(case.model, curvature="full", prior_precision=PRIOR, **case.options).fit(case.batches())
    assert relative_error(case.on_new(wrapped.covariance), dense(name, "last").covariance(PRIOR)) < tolerance(case)
    assert case.on_new(wrapped).task == case.task


@pytest.mark.slow
@on_every_third_case(0)
def test_default_laplace_predicts_as_the_model_does_under_a_tight_prior(name, case):
    out = case.on_new(LaplaceWrapper(case.model, prior_precision=1e10, **case.options).fit(case.batches()))
    outputs = dense(name, "last").new.outputs
    expected = outputs.log_softmax(-1) if case.task == "classification" else outputs
    assert relative_error(positions(case, out.logits), expected) < max(tolerance(case), 1e-4)


@pytest.mark.slow
@on_every_third_case(1)
def test_each_bootstrap_head_minimises_its_own_objective(name, case):
    wrapped = BootstrapWrapper(case.model, n_members=2, prior_precision=PRIOR, **case.options).fit(case.batches())
    reference = dense(name, "last")
    for member, draw in enumerate(positions(case, case.on_new(wrapped.sample), leading=1)):
        change = refit(case, reference.training, member)
        expected = reference.new.outputs + reference.new.jacobian @ change
        if case.task == "classification":
            draw, expected = draw.log_softmax(-1), expected.log_softmax(-1)
        assert relative_error(draw, expected) < max(tolerance(case), 1e-4)


def refit(case, training, member):
    """The Δ that minimises Σ w loss(outputs + JΔ) + ½δ‖Δ − ε‖², by damped Newton steps."""
    targets, keep = labels(case)
    outputs, j, targets = training.outputs[keep], training.jacobian[keep], targets[keep]
    weights = example_weights("dirichlet", TRAINING_ROWS, 0, member).to(j)
    weights = weights.repeat_interleave(len(keep) // TRAINING_ROWS)[keep]
    centre = prior_centre(case, j.shape[-1], member).to(j)
    variance = None if training.variance is None else training.variance[keep]
    change = torch.zeros_like(centre)
    for _ in range(50):
        moved = type(training)(outputs + j @ change, j, variance)
        if case.task == "classification":
            slope = moved.outputs.softmax(-1) - F.one_hot(targets, outputs.shape[1])
        else:
            slope = moved.outputs.sigmoid() - targets if variance is None else (moved.outputs - targets) / variance
        weighted = (weights[:, None, None] * j).flatten(0, 1).T
        gradient = weighted @ slope.flatten() + PRIOR * (change - centre)
        hessian = weighted @ (moved.hessians(case.task) @ j).flatten(0, 1) + PRIOR * torch.eye(len(change)).to(j)
        step = torch.linalg.solve(hessian, gradient)
        change = change - step / (1 + step.norm())
    assert step.norm() < 1e-8
    return change


def prior_centre(case, size, member):
    """The member's ε, in the order of the head's weight and then its bias."""
    head, source = case.inner.get_submodule(case.head), generator(0, "centre", member)
    rows = getattr(head, "out_features", None) or head.out_channels
    normal = torch.randn(rows, size // rows, generator=source, device=source.device) / PRIOR**0.5
    return normal.flatten() if head.bias is None else torch.cat([normal[:, :-1].flatten(), normal[:, -1]])
