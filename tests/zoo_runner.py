"""Runs a test on every row of the zoo, and checks that it leaves the model as it was."""

import functools
import inspect

import pytest
import torch
from torch.testing import assert_close
from zoo import ZOO


def on_every_case(test, names=ZOO):
    """For `test(name, case, ...)`. The model is in train mode, which wrappers must ignore."""

    @functools.wraps(test)
    def run(name, **more):
        case = ZOO[name]()
        model = case.model.train()
        values, facts = {key: tensor.clone() for key, tensor in model.state_dict().items()}, _facts(model)
        test(name, case, **more)
        assert_close(model.state_dict(), values, atol=0, rtol=0)
        assert _facts(model) == facts

    run.__signature__ = inspect.Signature([p for p in inspect.signature(test).parameters.values() if p.name != "case"])
    return pytest.mark.parametrize("name", names)(run)


def on_every_third_case(first):
    """For a test of what a method adds to gradients that another test checks on every case."""
    return functools.partial(on_every_case, names=list(ZOO)[first::3])


def _facts(model):
    def describe(module):
        hooks = {key: len(value) for key, value in vars(module).items() if "hooks" in key and isinstance(value, dict)}
        computed = {key: id(value) for key, value in vars(module).items() if torch.is_tensor(value)}
        return module.training, hooks, computed

    return [*map(describe, model.modules()), *((id(p), p.requires_grad, p.grad is None) for p in model.parameters())]
