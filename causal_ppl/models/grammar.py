"""Grammars: which programs the search may build, rule by rule."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from causal_ppl.frames.features import DOSE, TREATED
from causal_ppl.frames.table import require_choice
from causal_ppl.models.networks import Kernel, Match, Subset, Transform
from causal_ppl.models.operators import Add, Divide, Exp, Hole, IfThenElse, Multiply, Subtract
from causal_ppl.models.primitive import Leaf, Positions, Primitive
from causal_ppl.models.program import Program
from causal_ppl.models.readable import Affine, Constant, Curve, ShiftedCurve, Treated

FIXED_PROGRAMS = ("tarnet", "cfr", "dragonnet")
PARTS = (
    *("terms", "levels", "affine", "exp", "saturation", "kernel", "subset", "wide"),
    *("transform", "if", "arithmetic"),
)
LINK_COLUMNS = 200
KERNEL_OPTIONS = 6


@dataclass(frozen=True)
class Setting:
    """What the rules need to know about a log."""

    covariates: Positions
    screened: Positions  # the covariates that networks read, by relevance to the residual
    parents: Positions  # of the treatment
    propensity: Positions
    options: Positions  # flags and features of arms or candidates
    features: Positions  # those of them that are not one option's own flag
    has_control: bool
    are_arms: bool
    dose_range: tuple[float, float] | None
    max_depth: int
    tables: tuple[Primitive, ...] = ()  # of levels, which every program has

    @property
    def action(self) -> tuple[int, ...]:
        dose = (DOSE,) if self.dose_range else ()
        return (*((TREATED,) if self.has_control else ()), *dose, *self.options)

    def gated(self, node: Primitive) -> Primitive:
        return Multiply(Treated(), node) if self.has_control else node

    def match(self) -> Match:
        return Match(columns=Positions((*self.screened, *self.options)))

    def curve(self, start: float = 0.0) -> Curve:
        assert self.dose_range
        return Curve(low=self.dose_range[0], high=self.dose_range[1], start=start)


@dataclass(frozen=True)
class Grammar:
    """The rules of the search.

    Args:
        name: `"default"`, or `"paper"` for the paper's Table 1 alone.
        extra: Primitives of your own. Each may stand for the baseline or for the effect.
        without: Parts to leave out, among "terms" (the rules), "levels", "affine", "exp",
            "saturation", "kernel", "subset" (all networks), "wide" (the wide ones), "transform",
            "if" and "arithmetic".
    """

    name: str = "default"
    extra: tuple[Primitive, ...] = ()
    without: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        require_choice(self.name, ("default", "paper"), "grammar")
        for part in self.without:
            require_choice(part, PARTS, "without")
        if not all(isinstance(node, Primitive) for node in self.extra):
            raise TypeError("A grammar takes instances of causal_ppl.models.Primitive.")

    def adding(self, *primitives: Primitive) -> Grammar:
        return replace(self, extra=(*self.extra, *primitives))

    def has(self, part: str) -> bool:
        return part not in self.without and (
            part not in ("terms", "saturation") or self.name == "default"
        )

    def opening(self, setting: Setting) -> Program:
        """The root: an affine baseline and each action's mean effect."""
        return Grammar(without=self.without).start(setting)[0].base_model

    def start(self, setting: Setting) -> list[Program]:
        """The root's children, simplest first."""
        if self.name == "paper":
            root = Add(Constant(), *setting.tables, _paper_hole(setting, 1))
            return self.children(Program(root), setting)
        x, base = setting.covariates, _always(setting)
        baselines: list[Primitive] = [Affine(columns=x) if x and self.has("affine") else Add()]
        programs = [base.plus(baselines[0]), base]
        if not x or not setting.action:
            return programs
        if self.has("subset"):
            baselines.append(Add(baselines[0], Subset(columns=setting.screened)))
        baselines += [Add(baselines[0], node) for node in self._extras(setting)]
        programs += [base.plus(node, self._effect_hole(setting)) for node in baselines]
        if self.has("exp") and setting.has_control:
            # Effects that multiply the outcome, as on money and on counts.
            gated = setting.gated(Affine(columns=setting.screened, bias=True))
            growth = Exp(Add(Affine(columns=setting.screened), gated))
            programs.append(base.plus(baselines[0], growth))
        if self.has("exp") and setting.action == (TREATED,) and len(x) <= LINK_COLUMNS:
            index = Affine(columns=x)
            curves = (Multiply(_gain(), Exp(index)), Exp(index))
            links = [Add(curve, Subset(index, columns=Positions(), hidden=3)) for curve in curves]
            programs.append(base.plus(Hole(IfThenElse(Treated(), *links), role="link")))
        return programs

    def shapes(self, setting: Setting, few: Positions) -> list[Primitive]:
        """Effects in a few modifiers: a link, a slanted threshold and a smooth surface."""
        shapes: list[Primitive] = []
        if not few or not self.has("terms"):
            return []
        if self.has("exp") and setting.action == (TREATED,):
            shapes.append(Exp(Affine(columns=few)))
        if self.has("if") and setting.action == (TREATED,):
            shapes.append(IfThenElse(Affine(columns=few, bias=True), _gain(), Add()))
        options = setting.options if setting.are_arms else setting.features
        if self.has("kernel") and len(options) <= KERNEL_OPTIONS:
            dose = (DOSE,) if setting.dose_range else ()
            shapes.append(Kernel(columns=Positions((*few, *dose, *options))))
        return [setting.gated(shape) for shape in shapes]

    def children(self, program: Program, setting: Setting) -> list[Program]:
        """Each way to fill the program's first hole."""
        hole = program.holes[0]
        rules = {"effect": self._effects, "link": self._links, "paper": self._paper}
        return [
            program.rewritten(lambda node, new=filling: new if node is hole else node)  # type: ignore[misc]
            for filling in rules[hole.settings["role"]](hole, setting)
        ]

    def _extras(self, setting: Setting) -> list[Primitive]:
        """Fresh copies, so that each use has parameters of its own."""
        return [
            Program(node).rewritten(lambda part: part.rebuilt(part.operands)).root
            for node in self.extra
        ]

    def _effect_hole(self, setting: Setting) -> Hole:
        dose = (DOSE,) if setting.dose_range else ()
        columns = Positions((*setting.screened, *dose, *(setting.features or setting.options)))
        stand_in: Primitive = Affine(columns=setting.covariates)
        if self.has("subset") and setting.options:
            match = setting.match()
            stand_in = Add(match, Subset(match, columns=columns, hidden=8))
        elif self.has("subset"):
            stand_in = Subset(columns=columns, hidden=8 if dose else 5)
        return Hole(setting.gated(stand_in), role="effect")

    def _effects(self, hole: Hole, setting: Setting) -> list[Primitive]:
        def shapes() -> list[Primitive]:
            """Functions of the subject, and of the candidate if there are several."""
            found = self._extras(setting)
            if self.has("affine") and (setting.are_arms or not setting.options):
                found.append(Affine(columns=setting.covariates))
            if self.has("affine") and setting.options:
                # The hole's match, already trained, is a good place to start.
                known = [node for node in Program(hole).nodes if isinstance(node, Match)]
                both = Positions((*setting.covariates, *setting.features))
                found.append(Add(Affine(columns=both), known[0] if known else setting.match()))
            return found

        effects = [hole.operands[0], Add()]
        if setting.has_control or setting.options:
            effects += [setting.gated(node) for node in shapes()]
        if setting.dose_range:
            scaled = shapes()
            if self.has("subset") and not setting.options:
                scaled.append(Subset(columns=setting.screened, hidden=4))
            effects += [Multiply(setting.curve(start=0.3), Add(_gain(), node)) for node in scaled]
            if self.has("affine"):
                shifted = ShiftedCurve(
                    Affine(columns=setting.screened), **setting.curve(0.3).settings
                )
                effects.append(Multiply(shifted, Add(_gain(), shapes()[-1])))
        return effects

    def _links(self, hole: Hole, setting: Setting) -> list[Primitive]:
        """Each arm linear or exponential, in one shared index or in one of its own."""
        index = next(node for node in Program(hole).nodes if isinstance(node, Affine))
        own = Affine(columns=index.columns)
        arms = [
            (Multiply(_gain(), index), Exp(index)),
            (Exp(Multiply(_gain(), index)), index),
            (Multiply(_gain(), Exp(index)), Exp(index)),
            (own, Exp(index)),
            (Exp(own), index),
        ]
        return [hole.operands[0], *(IfThenElse(Treated(), *pair) for pair in arms)]

    def _paper(self, hole: Hole, setting: Setting) -> list[Primitive]:
        depth = hole.settings["depth"]
        rules: list[Primitive] = self._extras(setting)
        if self.has("subset"):
            few = Positions(sorted(setting.screened[:5]))
            sets = dict.fromkeys([setting.covariates, setting.parents, few, Positions()])
            rules += [Subset(columns=Positions((*s, *setting.action)), hidden=4) for s in sets]
        if self.has("transform") and setting.has_control:
            rules.append(Transform(columns=setting.covariates, hidden=4))
        if depth >= setting.max_depth:
            return rules

        def holes(count: int) -> list[Hole]:
            return [_paper_hole(setting, depth + 1) for _ in range(count)]

        if self.has("if"):
            rules += [IfThenElse(Treated(), *holes(2))] if setting.has_control else []
            rules.append(IfThenElse(*holes(3)))
        if self.has("arithmetic") and depth > 1:
            rules += [operator(*holes(2)) for operator in (Add, Subtract, Multiply, Divide)]
        return rules


class EffectGrammar(Grammar):
    """For a pseudo-outcome whose mean is an effect, so that there is no baseline and no action."""

    def opening(self, setting: Setting) -> Program:
        """A constant. Slopes would take most of what a few rules could say better."""
        return _always(setting)

    def start(self, setting: Setting) -> list[Program]:
        programs, x = super().start(setting), setting.covariates
        if self.name == "paper" or not x:
            return programs
        shapes = self._extras(setting)
        if self.has("exp"):
            shapes.append(Exp(Affine(columns=x)))
        if self.has("subset"):
            shapes.append(single_index(x))
            shapes.append(Subset(columns=setting.screened, hidden=5))
        return programs + [_always(setting).plus(shape) for shape in shapes]


def single_index(columns: Positions) -> Subset:
    return Subset(Affine(columns=columns), columns=Positions(), hidden=3)


def _gain() -> Constant:
    return Constant(scale=1.5, start=1.0)


def _paper_hole(setting: Setting, depth: int) -> Hole:
    columns = Positions((*setting.covariates, *setting.action))
    return Hole(Subset(columns=columns, hidden=4), role="paper", depth=depth)


def _always(setting: Setting) -> Program:
    """What every default program has: a constant, the propensity, and each action's mean effect."""
    parts: list[Primitive] = [Constant(), *setting.tables]
    if setting.propensity:
        parts.append(Affine(columns=setting.propensity))
    wide = [c for c in setting.action if c in (TREATED, DOSE) or setting.are_arms]
    if wide:
        parts.append(Affine(columns=Positions(wide), scale=1.0))
    if setting.options and not setting.are_arms:
        parts.append(Affine(columns=setting.options))
    if setting.dose_range:
        parts.append(setting.curve())
    return Program(Add(*parts))


def fixed_program(name: str, setting: Setting) -> Program:
    """TARNet, CFR or Dragonnet as the paper's Table 7 writes them."""
    require_choice(name, FIXED_PROGRAMS, "program")
    if not setting.has_control:
        raise ValueError(f"program={name!r} has a head per arm, so it needs discrete arms.")
    x = setting.parents if name == "dragonnet" else setting.covariates
    columns = Positions((*x, *(column for column in setting.action if column != TREATED)))
    leaf = Transform if name == "cfr" else Subset
    heads = [Add(Constant(), leaf(columns=columns)) for _ in range(2)]
    return Program(IfThenElse(Treated(), *heads))


def bind(root: Primitive, sources: Sequence[object], action_sources: Sequence[object]) -> Primitive:
    """Turn the column names in a user's primitives into positions."""
    place = [*enumerate(sources), *((-1 - i, name) for i, name in enumerate(action_sources))]

    def resolve(names: object) -> Positions:
        if names is None:
            return Positions(range(len(sources)))
        wanted = list(names) if isinstance(names, list | tuple) else [names]
        valid = [name for name in dict.fromkeys([*sources, *action_sources]) if name is not None]
        for name in wanted:
            require_choice(name, valid, "columns")
        return Positions(position for position, name in place if name in wanted)

    return Program(root).rewritten(lambda n: n.bound(resolve) if isinstance(n, Leaf) else n).root
