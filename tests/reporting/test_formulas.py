"""A program's text, evaluated as Python, is the function that the program computes."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit

import causal_ppl as cp
from causal_ppl.models import (
    Add,
    Affine,
    Constant,
    Divide,
    Exp,
    IfThenElse,
    Multiply,
    Program,
    Subset,
    Treated,
)
from causal_ppl.models.factors import ABOVE, BELOW, FALL, IF_CONTROL, IF_TREATED, LINE, RISE, Factor
from causal_ppl.models.primitive import Positions
from causal_ppl.models.rules import Rules
from causal_ppl.reporting.program_tree import program_tree

pytestmark = pytest.mark.filterwarnings("ignore::causal_ppl.CausalWarning")

NAMES = ["age", "visits", "smoker", "income", *(f"z{k}" for k in range(8))]
AGE, VISITS, SMOKER, INCOME = range(4)
OMITTED = r"\(\d+ smaller slopes, with sd under ([\d.e-]+)\)"
FUNCTIONS = {"exp": np.exp, "expm1": np.expm1, "sigmoid": expit}
FUNCTIONS["softplus"] = lambda value: np.logaddexp(0, value)


def table(n: int = 300) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(n, len(NAMES))), columns=NAMES)
    data["age"], data["visits"] = rng.integers(20, 70, n), rng.poisson(1.0, n)
    data["smoker"], data["income"] = rng.integers(2, size=n), rng.uniform(1e4, 9e4, n)
    return data.assign(t=rng.integers(2, size=n), y=rng.normal(50, 5, n))


def fixed(data: pd.DataFrame, covariates: list[str], treatment: str = "t") -> cp.NESTER:
    roles = {"treatment": treatment, "outcome": "y", "covariates": covariates}
    program = Add(Constant(), Affine(columns=[*covariates, treatment], scale=1.0))
    return cp.NESTER(**roles, program=program, progress=False).fit(data)


@pytest.fixture(scope="module")
def model():
    return fixed(table(), NAMES)


def with_program(model: cp.NESTER, *nodes, weights=None):
    """The model's formula for another program, with random weights; and its values by arm."""
    formula, program = model.program_, Program(Add(*nodes))
    drawn = np.random.default_rng(1).uniform(0.3, 0.6, program.size)
    mean = torch.tensor(drawn if weights is None else weights, dtype=torch.float64)
    best = replace(formula.mixture.best, program=program, mean=mean)
    sides = (model.encode(table()).given(arm).inputs() for arm in (0, 1))
    values = [formula.mixture.family.mean(program.compute(program.unpack(mean), s)) for s in sides]
    return replace(formula, mixture=replace(formula.mixture, best=best)), np.stack(values)


def evaluated(lines: list[str], data: pd.DataFrame) -> np.ndarray:
    code = re.sub(OMITTED, "0", " + ".join(f"({line})" for line in lines))
    code = re.sub(r"\(if ([^:]*): ", r"(bool(\1) * ", code)
    return np.array([eval(code, FUNCTIONS, row) for row in data.to_dict("records")])


def affine(*columns: int, bias: bool = False) -> Affine:
    return Affine(columns=Positions(columns), bias=bias)


def rules(model: cp.NESTER) -> Rules:
    def at(column: int, kind: int, value: float) -> Factor:
        feature = model.program_.names[column]
        return Factor(column, kind, (value - feature.center) / feature.scale)

    line = Factor(AGE, LINE, 0.0)
    return Rules(
        rules=[
            (at(AGE, RISE, 54.5),),
            (at(SMOKER, BELOW, 0.5),),
            (line,),
            (IF_TREATED, line, line),
            (IF_TREATED, at(VISITS, FALL, 0.5)),
            (IF_CONTROL, at(AGE, ABOVE, 40.5), Factor(INCOME, LINE, 0.0)),
            (IF_CONTROL,),
        ]
    )


PROGRAMS = {
    "rules": lambda model: [affine(AGE, SMOKER, -1), rules(model)],
    "link": lambda _: [
        Exp(Add(affine(AGE, SMOKER, bias=True), Multiply(Treated(), affine(AGE, bias=True))))
    ],
    "by arm": lambda _: [IfThenElse(Treated(), affine(AGE, bias=True), affine(AGE, INCOME))],
    "soft gate": lambda _: [IfThenElse(affine(INCOME), affine(AGE, -1), Constant())],
    "hard gate": lambda _: [IfThenElse(affine(VISITS), affine(-1), Constant(), beta=None)],
    "product": lambda _: [Multiply(affine(AGE, VISITS), affine(INCOME, -1))],
    "quotient": lambda _: [Divide(affine(AGE, -1), affine(SMOKER, bias=True))],
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_text_computes_what_the_program_does(model, name):
    (formula, values), data = with_program(model, *PROGRAMS[name](model)), table()
    rounding = 0.03 * values.std()
    for arm in (0, 1):
        shown = evaluated(formula.lines, data.assign(t=arm))
        np.testing.assert_allclose(shown, values[arm], atol=2 * rounding)
    np.testing.assert_allclose(
        evaluated(formula.effect_lines, data), values[1] - values[0], atol=rounding
    )


def test_omitted_slopes_come_last_and_are_within_their_stated_bound(model):
    weights = [*np.full(len(NAMES), 0.04), 1.5]
    formula, values = with_program(
        model, affine(*range(len(NAMES))), Rules(rules=rules(model).rules[:1]), weights=weights
    )
    assert "max(age - 54.5, 0)" in formula.lines[1]
    bound = float(re.fullmatch(OMITTED, formula.lines[-1])[1])
    error = evaluated(formula.lines, table()) - values[0]
    assert bound / 5 < error.std() < bound and abs(error.mean()) < 0.05


def test_it_is_simplified(model):
    formula = with_program(model, *PROGRAMS["rules"](model))[0]
    lines = formula.lines
    assert sum(bool(re.fullmatch(r"\S+ \* \(age - \S+\)", line)) for line in lines) == 1
    assert sum("smoker" in line for line in lines) == 1
    assert "if visits <= 0: " in formula.effect and ")**2" in formula.effect
    effect = with_program(model, *PROGRAMS["link"](model))[0].effect
    assert re.search(r"\* exp\(.*\) \* expm1\(", effect, re.DOTALL) and "count as at most" in effect
    assert max(map(len, effect.splitlines())) <= 100


def test_different_networks_and_arms_never_print_alike(model):
    networks = [Subset(columns=Positions((AGE, -1))) for _ in range(2)]
    lines = with_program(model, *networks)[0].effect_lines
    assert sorted(line.split(" * ")[1] for line in lines) == [
        f"subset_{k}(t, age)[{arm}]" for k in (1, 2) for arm in ("not t", "t")
    ]


def test_the_tree_shows_the_formulas_own_parts(model):
    formula = with_program(model, *PROGRAMS["rules"](model))[0]
    leaves = [leaf.label for side in program_tree(formula).children for leaf in side.children]
    assert leaves == formula.lines


def test_bands_read_as_ranges_and_changed_values_are_said():
    data = table().assign(band=lambda rows: pd.cut(rows.age, [0, 39, 99]))
    data.loc[:9, "income"], data.loc[10, "income"] = np.nan, 1e9
    data["y"] += 5 * (data.age > 39) + data.income.fillna(5e4).clip(0, 1e5) / 4e3
    text = str(fixed(data, ["band", "income"]).program_)
    assert re.search(r"band in \((0, 39|39, 99)\]", text) and "Interval" not in text
    assert re.search(r"income is held between .*, and counts as \d+ where it is missing\.", text)


def test_a_doses_effect_is_against_the_control():
    data = table().assign(y=lambda rows: rows.y + rows.age)
    model = fixed(data, ["z0"], "age")
    rows = data.head(1).assign(age=60)
    assert evaluated(model.program_.effect_lines, rows)[0] == pytest.approx(
        model.effect(rows, 60).estimate[0], rel=0.02
    )


def test_a_clear_average_effect_stays_in_the_program():
    rng = np.random.default_rng(0)
    data = table(600).assign(y=lambda rows: 0.3 * rows.t + rng.normal(size=600))
    roles = {"treatment": "t", "outcome": "y", "covariates": ["z0"], "progress": False}
    model = cp.NESTER(**roles, structural_cost=30).fit(data)
    assert model.average_effect().lower[1] > 0
    assert float(model.program_.effect_lines[0]) == pytest.approx(0.3, abs=0.15)
