"""What goes into NESTER's report, and in which order."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import pandas as pd

from causal_ppl.reporting import charts, findings
from causal_ppl.reporting.explanation import Explanation
from causal_ppl.reporting.formulas import Formula
from causal_ppl.reporting.pages import Picture, Report, Section
from causal_ppl.reporting.program_tree import program_tree
from causal_ppl.reporting.report import Checks, forest, group_forest


@dataclass(frozen=True)
class Effects:
    """What NESTER found."""

    averages: pd.DataFrame
    control: Hashable
    explanations: Sequence[Explanation]
    formula: Formula
    dose: tuple[pd.DataFrame, pd.DataFrame | None] | None  # the response, and its average slope
    groups: tuple[pd.DataFrame, pd.DataFrame] | None  # their effects, and their differences
    outcome: str
    survival: pd.DataFrame | None

    def sentences(self, prob: float) -> Iterator[str]:
        outcome, slope = self.outcome, self.dose[1] if self.dose else None
        if slope is not None:
            yield findings.trend(slope, outcome, prob)
        yield from findings.average_effects(self.averages, outcome, self.control, prob)
        if "compliers" in self.averages:
            yield findings.compliers(self.averages.iloc[0])
        if self.groups:
            yield findings.group_differences(*self.groups, prob)

    def sections(self) -> Iterator[Section]:
        yield from map(_in_short, self.explanations)
        yield self._averages()
        if self.survival is not None:
            text = (
                "The share with no event yet, had everyone been treated alike, adjusted for the "
                "covariates and for censoring. Each band is for one time at a time."
            )
            yield Section("Survival", text, [Picture.of(charts.survival, self.survival)])
        if self.groups:
            yield self._groups(*self.groups)

    def _averages(self) -> Section:
        table, outcome = self.averages, self.outcome
        treatment, details = table.index.name, {}
        named = table.rename(lambda value: f"{treatment} = {findings.label(value)}")
        # One interval is said better by its sentence.
        pictures = [forest(named, "Average effect", f"effect on {outcome}")] * (len(table) > 1)
        if self.dose:
            response, slope = self.dose
            pictures.insert(0, Picture.of(charts.dose_response, response, f"mean {outcome}"))
            details = {} if slope is None else {"The average slope": slope}
        text = (
            f"Against {treatment} = {findings.label(self.control)}. The estimate is doubly robust, "
            "and each row is scored by models that were fitted without it."
        )
        return Section("The average effect", text, pictures, table, details)

    def _groups(self, table: pd.DataFrame, differences: pd.DataFrame) -> Section:
        shown = table.droplevel(0) if len(table.index.unique(0)) == 1 else table
        title = f"Effect by {findings.listed(table.index.names[1:], ' and ')}"
        return Section(
            title,
            "The same estimate within each group.",
            [group_forest(shown, title, f"effect on {self.outcome}")],
            table,
            {"Each group less all the others": differences},
        )

    def program(self) -> Section:
        formula, root = self.formula, program_tree(self.formula)
        return Section(
            "The best program",
            "The likeliest single formula. Each subject's effect is an average "
            "over many such formulas; stability is the weight of those that have a given part.",
            [Picture.of(charts.tree, root, size=charts.tree_size(root))],
            details={"Stability of its parts": formula.stability} if len(formula.stability) else {},
            code=str(formula),
        )


def _in_short(explanation: Explanation) -> Section:
    title, table = f"In short: the {explanation.title}", explanation.table
    if len(table) == 1:  # its interval would only compete with the average's
        size = findings.figure(table.estimate.iloc[0])
        return Section(title, f"About {size} for every subject. {explanation.verdict}")
    text = (
        "Multiply each part by its estimate, and add them up. Stability is the weight of the "
        "ensemble's programs that have the part."
    )
    table = table.drop(columns="sd").round({"stability": 2})
    return Section(title, " ".join([text, explanation.verdict, *explanation.notes]), (), table)


def effect_report(found: Effects, pareto_k: float, model_means: object, checks: Checks) -> Report:
    return checks.report(
        f"The effect of {found.averages.index.name} on {found.outcome}",
        "the effect",
        [*found.sentences(checks.prob)],
        [*findings.disagreement(found.averages, model_means), *findings.rough_posterior(pareto_k)],
        [*found.sections(), found.program()],
    )
