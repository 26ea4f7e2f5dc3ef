"""Choose a wrapper for a CNN on digits, then decide which predictions to answer, flag, or widen into sets."""

from pathlib import Path

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_digits
from torch import nn

import capsa_like as cl

torch.manual_seed(0)
images, labels = (torch.tensor(array) for array in load_digits(return_X_y=True))
images = images.float().view(-1, 1, 8, 8) / 16
train, held_out, test = torch.randperm(len(labels)).split([600, 700, 497])
scrambled = images[test].flatten(1)[:, torch.randperm(64)].view(-1, 1, 8, 8)  # out-of-distribution

model = nn.Sequential(
    nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Flatten(), nn.Dropout(0.3), nn.Linear(576, 32), nn.ReLU(), nn.Linear(32, 10)
)
optimiser = torch.optim.Adam(model.parameters(), 5e-3)
for _ in range(15):
    for rows in train[torch.randperm(len(train))].split(32):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimiser.step()

kinds = {"Laplace": cl.LaplaceWrapper, "bootstrap": cl.BootstrapWrapper, "dropout": cl.DropoutWrapper}
wrappers = {name: kind(model).fit(images[train], labels[train]) for name, kind in kinds.items()}
report = cl.compare(wrappers, (images[test], labels[test]), scrambled)
print(report, end="\n\n")

wrapped, y = wrappers["bootstrap"], labels[test]
held_out_result, out, ood = (wrapped.predict(rows) for rows in (images[held_out], images[test], scrambled))
answer = cl.AbstentionRule(max_error=0.02).fit(held_out_result, labels[held_out])(out)
print(f"Answered {answer.float().mean():.0%} of the digits, with {(out.logits.argmax(1) != y)[answer].sum()} errors.")
flag = cl.NoveltyRule(false_alarms=0.05).fit(held_out_result)
print(f"Flagged {flag(out).float().mean():.0%} of them, and {flag(ood).float().mean():.0%} of the scrambled ones.")
sets = cl.ConformalRule(coverage=0.99).fit(held_out_result, labels[held_out])(out)
hits = sets.gather(1, y[:, None])
print(f"Sets of {sets.sum(1).float().mean():.2f} classes hold {hits.float().mean():.1%} of the labels.")

figure, axes = plt.subplots(2, 3, figsize=(13, 7), layout="constrained")
for name, wrapper in wrappers.items():
    cl.plot_reliability(wrapper.predict(images[test]), y, ax=axes[0, 0], label=name)
    cl.plot_risk_coverage(wrapper.predict(images[test]), y, ax=axes[0, 1], label=name)
report.plot(ax=axes[0, 2])
cl.plot_histograms(out, ood, ax=axes[1, 0])
cl.plot_decomposition(out, ood, ax=axes[1, 1])
report.plot("auroc_epistemic", ax=axes[1, 2])
Path("results").mkdir(exist_ok=True)
figure.savefig("results/image_classification.png", dpi=80)
