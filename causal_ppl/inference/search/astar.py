"""A* over partial programs."""

import heapq
from collections.abc import Callable, Iterable
from dataclasses import dataclass

MARGIN = 3.0  # nats behind the best, where a program's posterior odds are 1 in 20


@dataclass(frozen=True)
class Scored[Node]:
    """A node with its score if it is complete, or else a bound on its completions' scores."""

    node: Node
    value: float
    complete: bool


@dataclass(frozen=True)
class Found[Node]:
    """The complete nodes met, best first, and whether the cap ended the search."""

    complete: list[Scored[Node]]
    scored: int
    capped: bool


def search[Node](
    first: Iterable[Scored[Node]],
    expand: Callable[[Node], Iterable[Scored[Node]]],
    max_expansions: int,
    margin: float = 0.0,
) -> Found[Node]:
    """Expand the partial node with the lowest bound, until none can come within `margin`.

    With admissible bounds and no cap, the first result is the best of all complete nodes.
    """
    frontier: list[tuple[float, int, Node]] = []
    complete: list[Scored[Node]] = []
    scored = expansions = 0
    children = first
    while True:
        for child in children:
            scored += 1
            if child.complete:
                complete.append(child)
            else:
                heapq.heappush(frontier, (child.value, scored, child.node))
        best = min((child.value for child in complete), default=float("inf"))
        promising = bool(frontier) and frontier[0][0] < best + margin
        if not promising or expansions == max_expansions:
            return Found(sorted(complete, key=lambda child: child.value), scored, promising)
        children, expansions = expand(heapq.heappop(frontier)[2]), expansions + 1
