"""The checks that both estimators' reports hold, and CTPM's report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pandas as pd

from causal_ppl.diagnostics.contrasts import Unavailable
from causal_ppl.frames.schema import Roles
from causal_ppl.inference.assignment.overlap import POOR_OVERLAP
from causal_ppl.inference.policy.curves import Curves
from causal_ppl.reporting import assumptions, charts, findings
from causal_ppl.reporting.pages import MOST_TABLE_ROWS, Picture, Report, Section
from causal_ppl.reporting.policy_findings import Outcome

_ESTIMATE = ["estimate", "sd", "lower", "upper"]


@dataclass(frozen=True)
class Checks:
    """The diagnostics that both reports hold. One that does not apply is there as its reason."""

    overlap: pd.DataFrame
    histogram: pd.DataFrame | None
    balance: pd.DataFrame
    heterogeneity: pd.DataFrame | Unavailable
    sensitivity: pd.DataFrame | Unavailable
    propensities_known: bool
    notes: Sequence[str]
    choices: Mapping[str, object]
    prob: float
    roles: Roles

    def report(
        self, title: str, subject: str, found: list[str], cautions: list[str], first: list[Section]
    ) -> Report:
        """Add the checks to an estimator's own findings, cautions and sections."""
        if isinstance(self.heterogeneity, pd.DataFrame):
            found = [*found, findings.variation(self.heterogeneity, subject, self.prob)]
        threats, assurances = self._verdicts()
        sections = [
            *first,
            self._variation(subject),
            self._assignment(),
            self._confounding(subject),
        ]
        threats += [*cautions, *self.notes]
        assumed = [*assumptions.of_design(self.roles)]
        return Report(title, found, threats, assurances, sections, self.choices, assumed)

    def _verdicts(self) -> tuple[list[str], list[str]]:
        overlap, balance = (
            [*findings.poor_overlap(self.overlap)],
            [*findings.imbalance(self.balance)],
        )
        threats, assurances = overlap + balance, []
        # The fit's own warning rests on other propensities than the table, and on a lower bar.
        if not overlap and not any(note.startswith(POOR_OVERLAP) for note in self.notes):
            assurances.append("Similar subjects got every action.")
        if not balance:
            assurances.append("Weighting leaves no clear imbalance.")
        if self.propensities_known and not balance:
            assurances.append(
                "The chances of each action were given. If the log followed them, nothing is "
                "confounded."
            )
            return threats, assurances
        if isinstance(self.sensitivity, pd.DataFrame):
            fragile, text = findings.confounding(self.sensitivity)
            (threats if fragile else assurances).append(text)
        assurances.append(assumptions.unconfounded(self.roles))
        return threats, assurances

    def _variation(self, subject: str) -> Section:
        title, table = f"Does {subject} vary?", self.heterogeneity
        if isinstance(table, Unavailable):
            return Section(title, f"Not tested. {table}")
        tests, details = table.loc["rate"][[*_ESTIMATE, "p_value"]], {}
        for check, name in (
            ("calibration", "Calibration by predicted effect"),
            ("projection", "Best linear projection on covariates"),
        ):
            if check in table.index.unique("check"):
                details[name] = table.loc[check]
        if not findings.ranks_subjects(table):
            text = "On rows that it never saw, the model predicts about the same for all."
            return Section(title, text, details=details)
        return Section(
            title,
            "Subjects are ranked by a model that never saw them. A curve above zero means that the "
            "ranking finds those with larger effects; qini and autoc are two areas under it.",
            [Picture.of(charts.targeting, table), Picture.of(charts.calibration, table)],
            tests,
            details,
        )

    def _assignment(self) -> Section:
        overlap, balance = self.overlap, self.balance
        picture = (
            Picture.of(charts.effective_rows, overlap)
            if self.histogram is None
            else Picture.of(charts.propensities, self.histogram)
        )
        return Section(
            "Are similar subjects compared?",
            "Each kind of subject has to be seen under each action. Weighting by the chance of the "
            "logged action should then bring every covariate's imbalance near zero.",
            [picture, Picture.of(charts.balance, balance)],
            details={
                "Overlap and effective rows": overlap.sort_values(
                    "flagged", ascending=False, kind="stable"
                ),
                "Balance, worst first": balance.sort_values("after", key=abs, ascending=False),
            },
        )

    def _confounding(self, subject: str) -> Section:
        title, table = "What if a confounder is missing?", self.sensitivity
        if isinstance(table, Unavailable):
            return Section(title, f"Not computed. {table}")
        size = (7.0, 1.3 + 0.2 * min(len(table), 14))
        return Section(
            title,
            f"Thick lines show how far a confounder of each strength could move {subject}, and "
            "thin lines add sampling error. Red ones reach zero.",
            [Picture.of(charts.sensitivity, table, subject.removeprefix("the "), size=size)],
            details={"Bounds and robustness values": table.drop(columns="sd")},
        )


def forest(table: pd.DataFrame, title: str, x: object) -> Picture:
    return Picture.of(charts.forest, table, title, x, size=(4.8, 1.3 + 0.3 * len(table)))


def group_forest(table: pd.DataFrame, title: str, x: object) -> Picture:
    shown = table.iloc[:MOST_TABLE_ROWS]
    return forest(shown.set_axis(findings.group_labels(shown.index)), title, x)


def policy_report(
    outcome: Outcome,
    curves: Curves | None,
    doses: tuple[pd.DataFrame, pd.DataFrame] | None,
    groups: pd.DataFrame | None,
    limits: Sequence[str],
    checks: Checks,
) -> Report:
    """CTPM's report. `doses` are the shares given each dose, and the gain at each."""
    value, goal, baseline = outcome.value, outcome.decision.goal, outcome.baseline
    objective = value.xs("objective", level="quantity")
    whose = "the policy from the training split" if outcome.is_split else "the final policy"
    paired = objective.index.str.startswith("learned - ")
    sections = [
        Section(
            "The policy beside simple ones",
            f"Of {whose}, against {baseline}, on rows that it was not trained on. Of the simple "
            "policies, “everyone” gives each subject the learned action, with no limit; "
            "“best_constant” gives one action; “random” deals the learned actions out by chance.",
            [
                forest(objective[~paired], "Value of each policy", "objective"),
                forest(objective[paired], "Paired differences", "objective"),
            ],
            objective[[*_ESTIMATE, "ess", "supported"]],
            {
                "Each outcome under the learned policy": value.loc["learned"][_ESTIMATE],
                "The same in total": outcome.totals,
            },
        )
    ]
    if outcome.outline is not None:
        text = (
            "Groups that the final policy treats alike: each one's share of subjects, the share of "
            "it that is treated, and its commonest candidate and median dose where there are any."
        )
        alike, mix = outcome.outline
        sections.insert(0, Section("Who gets what", text, (), alike, {"The mix of actions": mix}))
    if groups is not None:
        own = groups.xs(("learned", "objective"), level=("policy", "quantity"))
        title = f"Value by {findings.listed(own.index.names, ' and ')}"
        text = "The one plan's objective, per subject of each group."
        picture = group_forest(own, title, "objective")
        sections.append(Section(title, text, [picture], own[[*_ESTIMATE, "rows"]]))
    if curves is not None:
        drawn = [charts.atetp, *[charts.cost_curve] * (curves.cost is not None)]
        text = f"What is gained as more subjects are treated, in the order of {whose}."
        pictures = [Picture.of(chart, curves) for chart in drawn]
        sections.append(Section("How many to treat", text, pictures, curves.areas.dropna()))
    if doses is not None:
        pictures = [
            Picture.of(charts.doses, doses[0]),
            Picture.of(charts.dose_response, doses[1], "gain in the objective"),
        ]
        text = (
            "The doses that the final policy gives, and the mean gain if all subjects got one "
            f"dose, with the candidates of {whose}."
        )
        sections.append(Section("How much to give", text, pictures))
    cautions, within = [], f", within {findings.listed(limits, ' and ')}" if limits else ""
    if not objective.supported["learned"]:
        cautions.append(
            "The log holds too few rows with the policy's actions to measure its value."
        )
    return checks.report(
        f"A policy to {'maximise' if goal.sign > 0 else 'minimise'} {goal.objective!r}{within}",
        "the gain",
        outcome.sentences(checks.prob),
        cautions,
        sections,
    )
