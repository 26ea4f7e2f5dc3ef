"""A stage goes around any wrapper, in its one pass."""

from dataclasses import replace

import pytest
import torch
from problems import WRAPPERS, assert_same, innermost, problem
from torch.testing import assert_close
from torch.utils._pytree import tree_map

import capsa_like as cl
from capsa_like._methods.predictive import Draws
from capsa_like._methods.stage import Stage
from capsa_like._wrappers.base import Wrapper
from capsa_like._wrappers.nest import Level
from capsa_like.extend import Needs


class Cooling(Stage):
    """Divides the logits by the mean confidence on held-out rows."""

    needs = Needs(validation=True)

    def learn(self, earlier, fit, data, validation):
        confidence = torch.cat([earlier.decompose(batch.inputs, fit).prediction.amax(1) for batch in validation])
        return replace(fit, stages=fit.stages | {"temperature": confidence.mean()})

    def transform(self, chunk, fit):
        gain = 1 / fit.stages["temperature"]
        scaled = replace(chunk, outputs=gain * chunk.outputs)
        return scaled if isinstance(chunk, Draws) else replace(scaled, covariance=chunk.covariance.scaled(gain))


class Norm(Stage):
    taps = ("features",)

    def fields(self, group, fit):
        return {"norm": group.features[:, :-1].norm(dim=1)}


class Staged(Wrapper):
    def __init__(self, model, *, stage, **options):
        level = Level(stage, stage, {"stage": stage}, stage={"cooling": Cooling, "norm": Norm}[stage]())
        super().__init__(model, level, options)

    @classmethod
    def _stored_class(cls):
        return cls


@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_transform_meets_every_draw_in_the_methods_own_pass(kind, tmp_path):
    model, x, y = problem()
    inner, staged = WRAPPERS[kind](model), Staged(WRAPPERS[kind](model), stage="cooling")
    with pytest.raises(cl.CapsaError, match="validation="):
        staged.fit(x, y)
    plain, out = (wrapped.fit(x, y, validation=(x, y))(x) for wrapped in (inner, staged))
    cooled = cl.decompose(inner.sample(x) / plain.prediction.amax(1).mean(), sources=list(plain.components))
    assert_close(out.prediction, cooled.prediction, atol=0.08 if "posterior" in out.components else 1e-5, rtol=0)
    assert out.aleatoric.mean() < 0.9 * plain.aleatoric.mean()
    staged.save(tmp_path / "file")
    assert_same(cl.load(tmp_path / "file", innermost(staged))(x), out, tolerance=0)
    passes = []
    model.body[0].register_forward_hook(lambda *_: passes.append(1))
    inner(x)
    alone = len(passes)
    staged(x)
    assert len(passes) == 2 * alone


def test_a_field_follows_its_rows_everywhere():
    model, x, y = problem()
    wrapped = Staged(Staged(cl.LaplaceWrapper(model), stage="cooling"), stage="norm").fit(x, y, validation=(x, y))
    out, expected = wrapped(x), model.body(x).norm(dim=1).detach()
    for own in (out, wrapped.predict(x, batch_size=10).to(x.device), tree_map(torch.clone, out)):
        assert_close(own.norm, expected)
    assert_close(out[3:6].to(torch.float64).norm, expected[3:6].double())
    masked = tree_map(torch.clone, replace(out, mask=y > 0))
    assert masked.mask.equal(y > 0) and masked.norm.equal(out.norm)


def test_a_tap_that_the_method_lacks_is_refused():
    model, x, y = problem()
    with pytest.raises(cl.CapsaError, match="needs the features"):
        Staged(cl.DropoutWrapper(model), stage="norm").fit(x, y)
