"""Programs as text, in column names and the data's own units."""

import html
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import pandas as pd
from torch import Tensor

from causal_ppl.frames.features import Feature, Names, quoted
from causal_ppl.inference.ensemble.mixture import REFIT_SHARE, Mixture
from causal_ppl.inference.ensemble.pooling import member_program
from causal_ppl.models.expressions import Part, Sum, bracketed, number
from causal_ppl.models.families import Family, Saturating
from causal_ppl.models.primitive import Primitive, View
from causal_ppl.models.program import Program
from causal_ppl.models.rules import Rule, Rules, rule_text


class Text(str):
    """A string that displays with its line breaks."""

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(self)}</pre>"


def sides(program: Program, mean: Tensor, family: Family, names: Names) -> tuple[list[Part], Sum]:
    """The constant and the other parts that ignore the treatment, and the sum of the rest."""
    view = View(program.unpack(mean), names)
    baseline, effect = (
        Sum.joined(
            [n.expression(view, family.scale) for n in program.addends if n.reads_action == acts]
        )
        for acts in (False, True)
    )
    constant = family.center + baseline.constant + effect.constant
    # A large offset needs more digits, to be as exact as the other parts.
    first = number(constant) if abs(constant) < 10 * family.scale else f"{constant:.12g}"
    return [Part((first,)), *baseline.parts], Sum(0.0, effect.parts)


def _whole(program: Program, mean: Tensor, family: Family, names: Names) -> Sum:
    baseline, effect = sides(program, mean, family, names)
    return Sum(0.0, (*baseline, *effect.parts))


def _stacked(title: str, lines: list[str]) -> Text:
    rows = [f"  - {line[1:]}" if line.startswith("-") else f"  + {line}" for line in lines[1:]]
    return Text("\n".join([f"{title} =", f"    {lines[0] if lines else 0}", *rows]))


@dataclass(frozen=True, repr=False)
class Formula:
    """The best program. Print it, or see `effect` and `stability`."""

    mixture: Mixture
    names: Names
    outcome: str
    two_arms: bool

    @property
    def program(self) -> Program:
        return self.mixture.best.program

    @property
    def has_effect(self) -> bool:
        """Whether any part of the program depends on the treatment."""
        return self.program.root.reads_action

    @property
    def lines(self) -> list[str]:
        whole = _whole(self.program, self.mixture.best.mean, self.mixture.family, self.names)
        return [*map(str, whole.parts)]

    @property
    def title(self) -> str:
        family, outcome = self.mixture.family, quoted(self.outcome)
        if isinstance(family, Saturating):
            span = Feature(self.outcome, center=family.low, scale=family.high - family.low)
            outcome = f"{bracketed(span.offset_text(0))} / {number(span.scale)}"
        return f"{family.link}({outcome})" if family.link else outcome

    def __repr__(self) -> str:
        return str(_stacked(self.title, self.lines))

    def _repr_html_(self) -> str:
        return Text(self)._repr_html_()

    @property
    def effect_lines(self) -> list[str]:
        values, scale = self.program.unpack(self.mixture.best.mean), self.mixture.family.scale
        root = self.program.effect.root
        if not self.two_arms:
            return [*map(str, root.expression(View(values, self.names), scale).addends)]
        treated, untreated = (View(values, self.names, arm) for arm in (True, False))
        given, less = root.expression(treated, scale), root.expression(untreated, -scale)
        # A network that reads the arm prints alike under both.
        alike = root.expression(treated, -scale).parts
        marked = (Part((*p.pieces, " if untreated")) if p in alike else p for p in less.parts)
        return [*map(str, Sum.joined([given, Sum(less.constant, tuple(marked))]).addends)]

    @property
    def effect(self) -> Text:
        """The effect's own formula: with two arms, treated minus control."""
        return _stacked(f"effect on {self.title}", self.effect_lines)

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
                shares[key] += REFIT_SHARE * refit.weight
        for node in self.program.addends:
            parts = [
                (str(Sum(0.0, node.expression(view, mixture.family.scale).parts)), _kind(node))
            ]
            if isinstance(node, Rules):
                parts = [(rule_text(rule, self.names), _outline(rule)) for rule in node.rules]
            part = "effect" if node.reads_action else "baseline"
            rows += [(text, part, round(shares[key], 6)) for text, key in parts if text != "0"]
        return pd.DataFrame(rows, columns=["term", "part", "stability"]).set_index("term")


def _outline(rule: Rule) -> tuple:
    return tuple(sorted({(factor.column, factor.is_test) for factor in rule}))


def _kind(node: Primitive) -> tuple:
    return tuple(part.key for part in Program(node).nodes)


def programs_table(mixture: Mixture, names: Names) -> pd.DataFrame:
    """The programs that were fitted on all rows, by score."""
    rows = []
    for member in mixture.members:
        text = str(_whole(*member_program(mixture.fits[member.fit], member), mixture.family, names))
        rows.append((text, member.loss, member.cost, member.weight))
    return pd.DataFrame(rows, columns=["program", "loss", "structural_cost", "weight"])
