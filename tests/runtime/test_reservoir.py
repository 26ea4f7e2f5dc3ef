import numpy as np
import pytest
import torch

from capsa_like._runtime.randomness import Reservoir, StridedSample


@pytest.mark.parametrize("batch", [1, 13, 2000])
@pytest.mark.parametrize("limits", [(300, 1e9), (1e9, 900), (1, 1)])
def test_it_keeps_the_smallest_keys_that_fit_whatever_the_batches(batch, limits):
    source = np.random.default_rng(0)
    keys, sizes = source.random(2000), source.integers(1, 9, (2000, 2))
    reservoir = Reservoir(lambda units, chosen: units[chosen], limits, min_units=5, join=np.concatenate)
    for units in np.split(np.arange(2000), range(batch, 2000, batch)):
        reservoir.add(units, keys[units], sizes[units])
    expected = []
    for unit in np.argsort(keys):
        if len(expected) >= 5 and (sizes[[*expected, unit]].sum(0) > limits).any():
            break
        expected.append(unit)
    assert np.concatenate([part.units for part in reservoir.parts()]).tolist() == sorted(expected)


@pytest.mark.parametrize("batch", [1, 13, 2000])
def test_thinning_keeps_every_kth_marked_position_whatever_the_batches(batch):
    sample = StridedSample(100)
    for values in torch.arange(2000).split(batch):
        sample.add(values[sample.choose(values % 2 == 0)])
    assert torch.cat(sample.parts).tolist() == list(range(0, 2000, 32)) and sample.seen == 1000
