"""`python -m causal_ppl`: both methods on real data, with a report of each."""

import argparse
from pathlib import Path

import causal_ppl as cp
from causal_ppl.reporting.findings import figure

WORTH = 3.0  # dollars for each test result that is collected


def smoking() -> cp.NESTER:
    """What quitting smoking did to the weight of 1,566 smokers (NHEFS)."""
    study = cp.datasets.load_nhefs()
    model = cp.NESTER(**study.roles).fit(study.data)
    means = study.data.groupby(study.treatment)[study.outcome].mean()
    print("NESTER on NHEFS: what does quitting smoking (qsmk) do to weight gain in kg (wt82_71)?")
    print(f"\n{model.explain()}\n")
    print(model.average_effect().to_string(float_format=figure))
    print(f"The crude difference, which is confounded, is {means[1] - means[0]:.2f}.")
    return model


def incentives() -> cp.CTPM:
    """Whom to pay, and how much, to collect the result of an HIV test (Thornton)."""
    trial = cp.datasets.load_thornton()
    log = trial.data.assign(paid=trial.data.tinc * trial.data.got)
    policy = cp.CTPM(
        treatment=trial.treatment,
        dose=trial.dose,
        covariates=trial.covariates,
        maximize=WORTH * cp.Effect("got") - cp.Effect("paid"),
    ).fit(log)
    print("CTPM on Thornton's experiment: whom to pay to collect an HIV test result, and how much?")
    print(f"Dollars per person on held-out rows, if a collected result is worth ${WORTH:g}:\n")
    value = policy.evaluate().xs("objective", level="quantity")
    print(value[["estimate", "sd", "lower", "upper"]].to_string(float_format=figure))
    return policy


def main() -> None:
    argparse.ArgumentParser(
        "python -m causal_ppl",
        description="Fit NESTER and CTPM to real data, and write two reports to this folder.",
    ).parse_args()
    for analysis, name in ((smoking, "nhefs_report.html"), (incentives, "thornton_report.html")):
        report = analysis().report()
        print("", *report.findings, *(f"Caution: {text}" for text in report.threats), sep="\n")
        report.save(name)
        print(f"\nWrote {Path(name).resolve()}\n")


if __name__ == "__main__":
    main()
