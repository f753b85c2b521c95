"""Level and power of the heterogeneity tests: `python -m benchmarks.heterogeneity [repeats]`."""

import argparse
import warnings

import pandas as pd

import causal_ppl as cp

ROWS = 1_000
SURFACES = {"constant": "level", "segments": "power"}
TESTS = {"qini": "rate", "autoc": "rate", "slope": "calibration"}


def rejections(surface: str, seed: int) -> dict[str, bool]:
    """Which 5% tests reject on one simulated study. A constant prediction has no slope."""
    study = cp.datasets.make_study(surface, ROWS, random_state=seed)
    model = cp.NESTER(**study.roles, random_state=seed, progress=False).fit(study.data)
    p_values = model.heterogeneity().p_value.droplevel("treatment").to_dict()
    rejected = {term: p_values.get((check, term), 1.0) < 0.05 for term, check in TESTS.items()}
    return rejected | {"ranked": ("calibration", "slope") in p_values}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repeats", type=int, nargs="?", default=200)
    repeats = parser.parse_args().repeats
    warnings.simplefilter("ignore", cp.CausalWarning)
    rates = {
        f"{surface} ({measure})": pd.DataFrame(
            rejections(surface, seed)
            for seed in range(repeats if measure == "level" else repeats // 4)
        ).mean()
        for surface, measure in SURFACES.items()
    }
    print(f"Share rejecting at 5% on {ROWS:,} rows: {repeats} studies, a quarter as many for power")
    print(pd.DataFrame(rates).T.round(3).to_string())
    print("ranked: the share in which differences were predicted, so that a test could reject")
    print(f"Monte Carlo standard error at 5%: {(0.05 * 0.95 / repeats) ** 0.5:.3f}")


if __name__ == "__main__":
    main()
