"""Equation 3 on CIFAR-10: `epistemic` from resampling and from seeds, beside a plain ensemble's."""

from common import agreement, cache, finish, images, network, options_for, panels

from capsa_like import BootstrapWrapper, EnsembleWrapper, evaluate

SCALE = {
    "model": ("cnn", "cnn", "resnet18"),
    "resamplings": (4, 2, 10),
    "seeds": (4, 2, 10),
    "members": (8, 2, 10),
    "epochs": (15, 1, 15),
}


def fitted(options):
    """The grid and the plain ensemble. Their members are cached."""
    (x, y), model = images(options, "cifar10_train"), network(options.model, 3).to(options.device)

    def ensemble(name, count):
        folder = cache(options, "cifar", name, options.model, options.epochs)
        return EnsembleWrapper(model, n_members=count, epochs=options.epochs, checkpoint_dir=folder)

    grid = BootstrapWrapper(ensemble("grid", options.seeds), method="retrain", n_members=options.resamplings)
    return grid.fit(x, y), ensemble("plain", options.members).fit(x, y)


def main():
    options = options_for(__file__, __doc__, **SCALE)
    x, y = images(options, "cifar10_test")
    grid, plain = (wrapped.predict(x) for wrapped in fitted(options))
    parts, corrected, (figure, (left, right)) = grid.components, grid.corrected_components, panels(2)
    results = {
        "seeds_against_ensemble": agreement(left, plain.epistemic, parts["seeds"], ("plain ensemble", "seeds")),
        "resampling_against_seeds": agreement(right, parts["seeds"], parts["resampling"], ("seeds", "resampling")),
        "seeds_over_resampling": parts["seeds"].mean() / parts["resampling"].mean(),
        "seeds_over_resampling_corrected": corrected["seeds"].mean() / corrected["resampling"].mean(),
        "plain": {name: part.mean() for name, part in parts.items()},
        "corrected": {name: part.mean() for name, part in corrected.items()},
        "accuracy": {"grid": evaluate(grid, y)["accuracy"], "ensemble": evaluate(plain, y)["accuracy"]},
    }
    finish(options, results, figure)


if __name__ == "__main__":
    main()
