"""Draws the README's picture from the demo's fits: `python docs/images/make_demo.py`."""

from pathlib import Path

import matplotlib.pyplot as plt

import causal_ppl as cp
from causal_ppl.__main__ import incentives, smoking

TITLES = (
    "NHEFS: covariate balance",
    "NHEFS: bounds under a hidden confounder",
    "Thornton: net gain by incentive",
)

model, policy = smoking(), incentives()
figure, axes = plt.subplots(1, 3, figsize=(12, 3.5), layout="constrained")
cp.plot.balance(model, axes[0])
cp.plot.sensitivity(model, axes[1]).set(xlabel="kg gained by quitting smoking", ylabel="")
cp.plot.dose_response(policy, axes[2]).set(xlabel="incentive, dollars", ylabel="dollars per person")
for ax, title in zip(axes, TITLES, strict=True):
    ax.set_title(title, loc="left", fontsize="medium", fontweight="bold")
figure.savefig(Path(__file__).with_name("demo.png"), dpi=100)
