"""Compare datamodels of a small MLP on MNIST, fitted on thousands of runs, with dropout and with real refits."""

import torch
import torch.nn.functional as F
from common import adam, agreement, cache, cached, finish, images, options_for, panels, samples
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from capsa_like import BootstrapWrapper, Datamodel, DropoutWrapper, EnsembleWrapper, decompose

BATCH, LR = 100, 1e-2


def main():
    scale = {"runs": (4000, 12, 100_000), "examples": (1000, 40, 50_000), "epochs": (20, 1, 20), "refits": (40, 2, 100)}
    options = options_for(__file__, __doc__, **scale)
    (x, y), (test, answers) = images(options, "mnist_train", options.examples), images(options, "mnist_test", 1000)
    x, test = (F.avg_pool2d(rows, 2).flatten(1) for rows in (x, test))
    model = nn.Sequential(nn.Linear(196, 32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 10)).to(options.device)
    name, true = ("datamodels", options.examples, options.epochs), F.one_hot(answers, 10).bool()
    loader = DataLoader(TensorDataset(x, y), BATCH, shuffle=True)
    model = cached(model, cache(options, *name), lambda model: adam(options.epochs, LR)(model, loader))

    def margins(wrapped):
        logits = samples(wrapped, test, options.device)
        return logits[..., true] - logits.masked_fill(true, -torch.inf).amax(-1)

    def retrained(inner, count, seed):
        training = {"epochs": options.epochs, "lr": LR, "checkpoint_dir": cache(options, *name, seed)}
        wrapped = BootstrapWrapper(inner, method="retrain", n_members=count, seed=seed, **training)
        return wrapped.fit(x, y, batch_size=BATCH)

    runs, grid = retrained(model, options.runs, 0), retrained(EnsembleWrapper(model), options.refits, 1)
    datamodel, held_out = Datamodel.fit(runs.example_weights_, margins(runs)), margins(grid)
    estimate = datamodel.uncertainty().epistemic
    real = decompose(held_out, sources=("resampling", "seeds"), task="binary")
    references = {
        "dropout": decompose(margins(DropoutWrapper(model)), task="binary").epistemic,
        "refits": real.epistemic,
        "refits, resampling part": real.components["resampling"],
    }
    figure, axes = panels(3)
    results = {
        name: agreement(ax, reference, estimate, (name, "datamodel"))
        for ax, (name, reference) in zip(axes, references.items(), strict=True)
    }
    predicted, actual = (values - values.mean(0) for values in (datamodel(grid.example_weights_), held_out.mean(1)))
    results["held_out_correlation"] = F.cosine_similarity(predicted, actual, 0).mean()
    results["ratio_to_corrected_resampling"] = estimate.mean() / real.corrected_components["resampling"].mean()
    finish(options, results, figure)


if __name__ == "__main__":
    main()
