"""Intervals for a regression on the diabetes table, and how they grow as one column leaves its range."""

from pathlib import Path

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_diabetes
from torch import nn

import capsa_like as cl

BMI = 2

torch.manual_seed(0)
x, y = (torch.tensor(array, dtype=torch.float32) for array in load_diabetes(return_X_y=True))
train, validation, held_out, test = torch.randperm(len(y)).split([222, 60, 80, 80])
x, y = (x - x[train].mean(0)) / x[train].std(0), (y - y[train].mean()) / y[train].std()

model = nn.Sequential(nn.Linear(10, 16), nn.SiLU(), nn.Linear(16, 1))
optimiser = torch.optim.Adam(model.parameters(), 1e-2, weight_decay=0.03)
for _ in range(200):
    optimiser.zero_grad()
    nn.functional.mse_loss(model(x[train])[:, 0], y[train]).backward()
    optimiser.step()

# The wrapper takes its noise from `validation`, so the rule needs other rows.
wrapped = cl.LaplaceWrapper(model, layers="all").fit(x[train], y[train], validation=(x[validation], y[validation]))
out = wrapped.predict(x[test])
print(cl.evaluate(out, y[test]))
lower, upper = cl.ConformalRule(coverage=0.9).fit(wrapped.predict(x[held_out]), y[held_out])(out)
inside = (lower[:, 0] <= y[test]) & (y[test] <= upper[:, 0])
print(f"Conformal intervals of width {(upper - lower).mean():.2f} hold {inside.float().mean():.0%} of the targets.")

patients = torch.zeros(100, 10)
patients[:, BMI] = torch.linspace(-8, 8, 100)
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
cl.plot_bands(patients[:, BMI], wrapped.predict(patients), ax=left).set_xlabel("body mass index, standardised")
cl.plot_reliability(out, y[test], ax=right)
Path("results").mkdir(exist_ok=True)
figure.savefig("results/tabular_regression.png", dpi=80)
