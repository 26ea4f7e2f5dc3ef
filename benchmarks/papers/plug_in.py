"""Test the plug-in principle on 11 disjoint parts of MNIST: do bootstraps of one part vary as the other ten do?"""

import torch
from common import agreement, cache, finish, images, network, options_for, panels, samples

from capsa_like import BootstrapWrapper, EnsembleWrapper


def main():
    options = options_for(__file__, __doc__, model=("mlp", "mlp", "resnet18"), seeds=(10, 2, 10), epochs=(15, 1, 15))
    (x, y), (test, labels) = images(options, "mnist_train"), images(options, "mnist_test")
    *parts, spare = torch.arange(len(x) // 11 * 11).view(-1, 11).T
    model = network(options.model, 1).to(options.device)

    def ensemble(seed):
        folder = cache(options, "plug_in", options.model, options.epochs, seed)
        return EnsembleWrapper(model, n_members=options.seeds, epochs=options.epochs, seed=seed, checkpoint_dir=folder)

    def true_class(wrapped, rows):
        p = samples(wrapped.fit(x[rows], y[rows]), test, options.device).softmax(-1)
        return p[..., torch.arange(len(labels)), labels]

    real = torch.stack([true_class(ensemble(seed), rows) for seed, rows in enumerate(parts)])
    resampled = true_class(BootstrapWrapper(ensemble(10), method="retrain", n_members=10), spare)
    figure, (left, right) = panels(2)
    between, name = real.mean(1).std(0), "std over real data sets"
    results = {
        "bootstrap": agreement(left, between, resampled.mean(1).std(0), (name, "std over bootstraps")),
        "one_ensemble": agreement(right, between, real[0].std(0), (name, "std inside one ensemble")),
    }
    finish(options, results, figure)


if __name__ == "__main__":
    main()
