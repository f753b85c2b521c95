"""What a policy does and what it is worth, in sentences."""

from collections.abc import Iterator
from dataclasses import dataclass

import pandas as pd

from causal_ppl.inference.policy.decision_rule import DecisionRule
from causal_ppl.reporting.findings import (
    MOST_LISTED,
    direction_of,
    figure,
    interval_of,
    label,
    listed,
    percent,
)

_RIVALS = {
    "best_constant": "the best single action for all",
    "random": "the same actions dealt out at random",
    "everyone": "treating everyone with no limit",
}


@dataclass(frozen=True)
class Outcome:
    """A plan for some rows: `evaluate`'s table, and any outline of who gets what."""

    value: pd.DataFrame
    outline: tuple[pd.DataFrame, pd.DataFrame] | None
    rows: int
    is_split: bool  # whether the values are those of the policy from the training split
    decision: DecisionRule
    baseline: str

    def sentences(self, prob: float) -> list[str]:
        if not self.value.estimate["learned", "share"] and not (
            self.outline and len(self.outline[1])
        ):
            return ["The policy treats nobody: no subject is worth treating, or fits the limits."]
        found = [*self._actions(), self._totals(prob), *self._comparisons(prob)]
        if self.is_split:
            found.append(
                "These gains, and those below, are of the policy from the training split: the same "
                "procedure on two thirds of the rows, valued on the other third. The final policy "
                "learned from all rows, and can be valued only on new ones."
            )
        return found

    def _actions(self) -> Iterator[str]:
        if self.outline is None:
            return
        groups, mix = self.outline
        text = f"The final policy treats {percent(mix['share'].sum())} of subjects"
        if "candidate" in groups:
            shares = (f"{name} for {percent(share)}" for name, share in mix["share"].items())
            text += f", with {listed(shares)}"
        yield f"{text}."
        shown = groups[groups.treated >= groups.treated.max() / 2].sort_values(
            "share", ascending=False
        )
        for who, row in shown.head(MOST_LISTED - 1).iterrows() if groups.treated.any() else ():
            action = [f"most often with {row.candidate}"] if "candidate" in row else []
            action += [f"at a median dose of {label(row.dose)}"] if "dose" in row else []
            where = (
                f"Where {who} ({percent(row.share)} of subjects), it treats {percent(row.treated)}"
            )
            if len(groups) > 1:
                yield ", ".join([where, *action]) + "."
            elif "dose" in row:
                yield f"Its median dose is {label(row.dose)}."

    @property
    def totals(self) -> pd.DataFrame:
        """Of each quantity that adds up over subjects."""
        table = self.value.loc["learned"][["estimate", "sd", "lower", "upper"]] * self.rows
        return table.drop(["share", *["objective"] * (not self.decision.goal.objective.is_linear)])

    def _totals(self, prob: float) -> str:
        totals, slopes = self.totals, self.decision.usual_gradient
        parts = []
        for name, row in sorted(totals.iterrows(), key=lambda pair: pair[0] != "objective"):
            if name == "objective":
                what = "the total gain" if self.decision.goal.sign > 0 else "the total objective"
            elif self.decision.goal.quantities[name] @ slopes < 0 and row.estimate >= 0:
                what = f"the spend on {name}"
            else:
                what = f"the change in {name}"
            parts.append(f"{what} is {figure(row.estimate)} ({interval_of(row, prob)})")
        return f"Over all {self.rows:,} subjects, against {self.baseline}: {'; '.join(parts)}."

    def _comparisons(self, prob: float) -> Iterator[str]:
        """The plan's value, and whether it beats each simple policy that differs from it."""
        objective, sign = self.value.xs("objective", level="quantity"), self.decision.goal.sign
        learned = objective.loc["learned"]
        verdict = {1: "", -1: " That is a loss.", 0: " That is not a clear gain."}
        each = " per subject" * self.decision.goal.objective.is_linear
        yield (
            f"On held-out rows, its objective is {figure(learned.estimate)}{each} "
            f"({interval_of(learned, prob)})." + verdict[int(sign) * direction_of(learned)]
        )
        verbs = {1: "beats", -1: "does worse than", 0: "is not significantly different from"}
        for name, rival in _RIVALS.items():
            gap = objective.loc[f"learned - {name}"]
            if gap.estimate != 0:
                yield (
                    f"It {verbs[int(sign) * direction_of(gap)]} {rival}: the difference is "
                    f"{figure(gap.estimate)} ({interval_of(gap, prob)})."
                )
            elif name == "best_constant":
                yield "It is the same as giving one action to all whom it treats."
