"""Programs as text, in column names and the data's own units."""

import html
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import pandas as pd
from torch import Tensor

from causal_ppl.frames.features import DOSE, TREATED, Feature, Names, quoted
from causal_ppl.frames.schema import Schema
from causal_ppl.frames.treatments import Treatments
from causal_ppl.inference.ensemble.mixture import Mixture
from causal_ppl.inference.ensemble.pooling import member_program
from causal_ppl.inference.estimation.learner import Models
from causal_ppl.models.expressions import Part, Sum, bracketed, number
from causal_ppl.models.factors import Rule, rule_text
from causal_ppl.models.families import Family, Saturating
from causal_ppl.models.hazard import Hazard
from causal_ppl.models.primitive import Primitive, View
from causal_ppl.models.printing import printed
from causal_ppl.models.program import Program
from causal_ppl.models.rules import Rules
from causal_ppl.models.terms import Term, Terms, every_term, given, scaled, simplified
from causal_ppl.reporting.findings import label

WIDTH = 90


class Text(str):
    """A string that displays with its line breaks."""

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(self)}</pre>"


def sides(program: Program, mean: Tensor, family: Family, names: Names) -> tuple[Terms, Terms]:
    """The terms of the parts that ignore the treatment, with the constant, and of the rest."""
    view = View(program.unpack(mean), names)
    baseline, acting = (
        tuple(t for node in nodes for t in node.expression(view, family.scale))
        for nodes in ([n for n in program.addends if not n.reads_action], program.effect.addends)
    )
    acting = simplified(acting, names)
    baseline += (Term(family.center), *(term for term in acting if term.is_constant))
    return baseline, tuple(term for term in acting if not term.is_constant)


def stacked(parts: Sequence[Part], indent: str = "") -> list[str]:
    """A part to a line. One that is too long has the sums inside it stacked in turn."""
    lines = []
    for place, part in enumerate(parts):
        own = [""]
        for piece in part.pieces:
            if isinstance(piece, Sum) and len(str(part)) > WIDTH and len(str(piece)) > WIDTH / 3:
                own += [*stacked(piece.parts, f"{indent}    "), f"{indent}    "]
            else:
                own[-1] += str(piece)
        sign, first = ("-", own[0][1:]) if own[0].startswith("-") else ("+", own[0])
        lines += [f"{indent}  {sign} {first}" if place else f"{indent}    {own[0]}", *own[1:]]
    return lines or [f"{indent}    0"]


@dataclass(frozen=True, repr=False)
class Formula:
    """The best program. Print it, or see `effect` and `stability`."""

    mixture: Mixture
    names: Names
    outcome: str
    treatments: Treatments | None = None
    is_instrumented: bool = False

    @classmethod
    def of(
        cls, models: Models, schema: Schema, outcome: int = 0, treatments: Treatments | None = None
    ) -> Formula:
        names = replace(schema.names, propensities=models.logging.feature_range())
        mixture, roles = models.outcomes[outcome] if outcome else models.main, schema.roles
        return cls(mixture, names, str(roles.outcomes[outcome]), treatments, bool(roles.take_up))

    @property
    def program(self) -> Program:
        return self.mixture.best.program

    @property
    def has_effect(self) -> bool:
        """Whether any part of the program depends on the treatment."""
        return self.program.root.reads_action or self.is_instrumented

    @cached_property
    def _terms(self) -> tuple[Terms, Terms]:
        return sides(self.program, self.mixture.best.mean, self.mixture.family, self.names)

    @property
    def sums(self) -> tuple[Sum, Sum]:
        """The parts that ignore the treatment, and those that read it."""
        return _sums(self._terms, self.mixture.family, self.names)

    @property
    def lines(self) -> list[str]:
        return [str(part) for side in self.sums for part in side.parts]

    @property
    def title(self) -> str:
        family, outcome = self.mixture.family, quoted(self.outcome)
        if isinstance(family, Saturating):
            span = Feature(self.outcome, center=family.low, scale=family.high - family.low)
            outcome = f"{bracketed(span.offset_text(0))} / {number(span.scale)}"
        if self.is_instrumented:
            return f"effect on {outcome} among compliers"
        return f"{family.link}({outcome})" if family.link else outcome

    def _text(self, title: str, parts: Sequence[Part], terms: Terms) -> Text:
        """With a note wherever the function is not just what the symbols say."""
        shown, family = "\n".join(stacked(parts)), self.mixture.family
        inside = [*every_term(terms)]
        features = [self.names[factor.column] for term in inside for factor in term.rule]
        notes = [feature.note for feature in features if feature.symbol in shown]
        notes += [call.note for term in inside for call in term.calls]
        if family.link == "log":
            notes.append(f"{self.title} levels off at {number(family.center + family.ceiling)}.")
        if isinstance(family, Hazard):
            notes.append("It is relative to a baseline that varies with time. Higher means sooner.")
        return Text("\n".join([f"{title} =", shown, *filter(None, dict.fromkeys(notes))]))

    def __repr__(self) -> str:
        parts = [part for side in self.sums for part in side.parts]
        return str(self._text(self.title, parts, self._terms[0] + self._terms[1]))

    def _repr_html_(self) -> str:
        return Text(self)._repr_html_()

    @cached_property
    def _effect(self) -> Terms:
        assert self.treatments is not None
        if self.is_instrumented:
            return self._terms[0]
        acting, treatments = self._terms[1], self.treatments
        option, dose = treatments.read(None, "control")
        control = given(acting, {TREATED: option, DOSE: dose}, self._against)
        if treatments.two_arms:
            acting = given(acting, {TREATED: 1}, self.names[TREATED].symbol)
        return simplified(acting + scaled(control, -1), self.names)

    @property
    def _against(self) -> str:
        assert self.treatments is not None
        if self.treatments.actions.arms:
            return self.names[TREATED].negation
        return f"{quoted(self.treatments.name)} of {label(self.treatments.control)}"

    @property
    def effect_lines(self) -> list[str]:
        return [*map(str, printed(self._effect, self.names).parts)] or ["0"]

    @property
    def effect(self) -> Text:
        """The effect's own formula: the program, less the program at the control."""
        if self.is_instrumented:
            return Text(self)
        assert self.treatments is not None
        against = f" against {self._against}" * (not self.treatments.two_arms)
        parts = printed(self._effect, self.names).parts
        return self._text(f"effect on {self.title}{against}", parts, self._effect)

    @cached_property
    def stability(self) -> pd.DataFrame:
        """For each part, the weight of the ensemble's programs that have it.

        Rules count as the same when they do the same to the same columns, whatever the knots.
        """
        mixture, rows = self.mixture, []
        view = View(self.program.unpack(mixture.best.mean), self.names)
        kinds = [{_kind(node) for node in fit.program.base_model.addends} for fit in mixture.fits]
        shares: dict[tuple, float] = defaultdict(float)
        for member in mixture.members:
            rules = mixture.fits[member.fit].program.rules
            for key in kinds[member.fit] | {_outline(rules[i]) for i in member.rules}:
                shares[key] += member.weight * mixture.own_share
        for refit in mixture.refits:
            for key in {*map(_kind, refit.program.base_model.addends), *map(_outline, refit.rules)}:
                shares[key] += mixture.refit_share * refit.weight
        for node in self.program.addends:
            terms = node.expression(view, mixture.family.scale)
            shown = printed(tuple(term for term in terms if not term.is_constant), self.names)
            parts = [(str(shown), _kind(node))]
            if isinstance(node, Rules):
                parts = [(rule_text(rule, self.names), _outline(rule)) for rule in node.rules]
            part = "effect" if node.reads_action or self.is_instrumented else "baseline"
            rows += [(text, part, round(shares[key], 6)) for text, key in parts if text != "0"]
        return pd.DataFrame(rows, columns=["term", "part", "stability"]).set_index("term")


def _sums(terms: tuple[Terms, Terms], family: Family, names: Names) -> tuple[Sum, Sum]:
    return printed(terms[0], names, family.scale), printed(terms[1], names)


def _outline(rule: Rule) -> tuple:
    return tuple(sorted({(factor.column, factor.is_test) for factor in rule}))


def _kind(node: Primitive) -> tuple:
    return tuple(part.key for part in Program(node).nodes)


def programs_table(mixture: Mixture, names: Names) -> pd.DataFrame:
    """The programs that were fitted on all rows, by score."""
    rows = []
    for member in mixture.members:
        terms = sides(*member_program(mixture.fits[member.fit], member), mixture.family, names)
        text = str(Sum(tuple(p for own in _sums(terms, mixture.family, names) for p in own.parts)))
        rows.append((text, member.loss, member.cost, member.weight))
    return pd.DataFrame(rows, columns=["program", "loss", "structural_cost", "weight"])
