"""A structure of the curvature is one class."""

import pytest
from problems import assert_same, problem

import capsa_like as cl
from capsa_like._laplace.curvatures import CURVATURES, Diagonal


@pytest.fixture
def doubled():
    class Doubled(Diagonal):
        name = "doubled"

        def eigen(self, scale):
            eigen = super().eigen(scale)
            return eigen._replace(values=2 * eigen.values)

    yield Doubled.name
    del CURVATURES[Doubled.name]


@pytest.mark.parametrize("layers", ["last", "all"])
def test_both_collectors_take_it_and_save_it(doubled, layers, tmp_path):
    model, x, y = problem()
    options = {"layers": layers, "prior_precision": 2.0, "fisher": "exact"}
    wrapped = cl.LaplaceWrapper(model, curvature=doubled, **options).fit(x, y)
    wrapped.save(tmp_path / "file")
    twice = cl.LaplaceWrapper(model, curvature="diagonal", **options).fit([(x, y), (x, y)])
    assert_same(cl.load(tmp_path / "file", model)(x), twice(x))
    assert "doubled" in wrapped.summary()
