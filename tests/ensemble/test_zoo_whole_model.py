"""Dropout and ensembles on every model in the zoo, against plain loops."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from zoo import ZOO
from zoo_case import TRAINING_ROWS, main_output
from zoo_reference import clone, dropout_draws, labels, positions, relative_error, standard_errors_apart, tolerance
from zoo_runner import on_every_case, on_every_third_case

from capsa_like import CapsaError, CapsaWarning, DropoutWrapper, EnsembleWrapper
from capsa_like._sampling.ensemble import TrainedEnsemble

pytestmark = pytest.mark.slow


@on_every_case
def test_dropout_matches_train_mode_in_distribution(name, case):
    p = None if case.dropout else 0.3
    draws = case.on_new(DropoutWrapper(case.model, n_samples=600, p=p, **case.options).sample)
    assert standard_errors_apart(positions(case, draws, leading=1), dropout_draws(case, 3000, p)) < 5


@on_every_third_case(1)
def test_a_list_of_members_matches_a_plain_loop(name, case):
    other = ZOO[name]()
    with torch.no_grad():
        for parameter in other.inner.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
        members = [clone(case.inner).eval(), other.inner]
        outputs = torch.stack([positions(case, main_output(case.on_new(member))) for member in members]).double()
    wrapped = EnsembleWrapper([case.model, other.model], **case.options)
    assert relative_error(positions(case, case.on_new(wrapped.sample), leading=1), outputs) < tolerance(case)
    epistemic = case.on_new(wrapped).epistemic
    assert relative_error(epistemic, disagreement(outputs, case.task)) < tolerance(case)


def disagreement(outputs, task):
    if task in ("regression", "heteroscedastic"):
        return outputs.var(0, correction=0)
    p = outputs.softmax(-1) if task == "classification" else torch.stack([outputs, -outputs], -1).sigmoid()
    return (p * (p / p.mean(0)).log()).sum(-1).mean(0)


def trained(case, batches, **options):
    """Two members. One epoch on twelve rows leaves them worse than the model, and `fit` may say so."""
    wrapped = EnsembleWrapper(case.model, n_members=2, epochs=1, **options, **case.options)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*clearly worse", CapsaWarning)
        return wrapped.fit(batches)


WITH_BARE_SCALARS = {"bare_parameters": "gain", "temperature": "heat"}


@on_every_third_case(0)
def test_fresh_members_differ_and_keep_frozen_parameters(name, case):
    if not any(parameter.requires_grad for parameter in case.model.parameters()):
        with pytest.raises(CapsaError, match="requires_grad_"):
            trained(case, case.batches())
        return
    if name in WITH_BARE_SCALARS:
        with pytest.warns(CapsaWarning, match=f"No reset_parameters.*{WITH_BARE_SCALARS[name]}"):
            wrapped = trained(case, case.batches())
    else:
        wrapped = trained(case, case.batches())
    first, second = case.on_new(wrapped.sample)
    assert (first - second).abs().max() > 1e-3 and (case.on_new(wrapped).epistemic > 0).all()
    for key, parameter in case.inner.named_parameters():
        redrawn = [member.get(key) for member in wrapped._estimator.fit.state.members.tensors]
        assert [tensor is not None for tensor in redrawn] == [parameter.requires_grad] * 2
        if parameter.requires_grad and key != WITH_BARE_SCALARS.get(name):
            assert all((tensor - parameter).abs().max() > 0.01 for tensor in redrawn), f"{key} was not drawn again"


@pytest.mark.parametrize("name", ZOO)
def test_a_member_takes_the_step_that_plain_adam_takes(name, monkeypatch):
    monkeypatch.setattr(TrainedEnsemble, "_require_members_differ", lambda *_: None)  # this training has no randomness
    case = ZOO[name]()
    if name == "frozen":
        case.model.requires_grad_(True)
    remove_randomness(case.inner)
    draw = case.on_new(trained(case, case.batches(TRAINING_ROWS), init="trained", lr=0.02).sample)[0]
    model = clone(case.inner).to(torch.promote_types(case.dtype, torch.float32)).train()
    args = [x.float() if x.dtype in (torch.float16, torch.bfloat16) else x for x in case.args]
    loss(case, model(*args, **case.kwargs)).backward()
    torch.optim.Adam(model.parameters(), 0.02).step()
    with torch.no_grad():
        before, after = (main_output(case.on_new(m.eval().to(case.dtype))).double() for m in (clone(case.inner), model))
    assert relative_error(draw - before, after - before) < 0.2


def remove_randomness(model):
    for module in model.modules():
        for key in ("p", "dropout", "rate"):
            if isinstance(getattr(module, key, None), float):
                setattr(module, key, 0.0)


def loss(case, returned):
    outputs, (targets, keep) = positions(case, main_output(returned)), labels(case)
    if case.task == "classification":
        return F.cross_entropy(outputs[keep], targets[keep])
    targets = targets.to(outputs)
    if case.task == "heteroscedastic":
        return F.gaussian_nll_loss(outputs, targets, returned[1])
    return (F.mse_loss if case.task == "regression" else F.binary_cross_entropy_with_logits)(outputs, targets)
