"""The author that needs no model: it turns the catalogue's knobs, and learns what each is worth.

It takes the logarithm of a speed-up to be the sum of one effect for each knob's value. An open
node's priority comes from its parent's measurement plus a hopeful guess at its best change.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jax_uccl_ep.tune._transformations import Transformation
from jax_uccl_ep.tune._tree import Attempt, Node, Tree

Point = tuple[str | None, ...]  # A value for each knob.

_SCATTER = 0.02  # What the sum of effects leaves unexplained, noise included.
_DOUBT = 0.03  # Of every worth, so that a new value comes before one that has brought nothing.
_HOPELESS = 0.1  # How far a node's hope may lie below the best, before it is pruned.


class Catalogue:
    def __init__(self, transformations: Sequence[Transformation], seed: int) -> None:
        self._transformations, self._seed = transformations, seed
        self._by_intention = {t.intention: k for k, t in enumerate(transformations)}
        self._by_knob = {t.knob: k for k, t in enumerate(transformations)}
        self._points: dict[str, Point] = {}

    def plan(self, tree: Tree) -> list[dict[str, Any]]:
        beliefs, tried = self._beliefs(tree), self._tried(tree)
        floor = max(map(_score, [tree.root, *tree.attempts])) - _HOPELESS

        def priority(start: Attempt, knob: int | None) -> float | None:
            point = self._point(start.program)
            changes = [p for p in self._turns(point, knob) if p not in tried]
            hope = _score(start) + max((beliefs.hope(point, p) for p in changes), default=-math.inf)
            return round(0.5 + math.tanh(2 * hope) / 2, 4) if hope >= floor else None

        edits: list[dict[str, Any]] = []
        for node in tree.open_nodes():
            revised = priority(tree.start_of(node), self._by_intention.get(node.intention))
            if revised is None:
                edits.append({"op": "prune", "node": node.number})
            elif revised != node.priority:
                edits.append({"op": "update", "node": node.number, "priority": revised})
        if (closed := tree.unplanned) and closed.best:
            for knob, transformation in enumerate(self._transformations):
                if (new := priority(closed.best, knob)) is not None:
                    child = {"parent": closed.number, "intention": transformation.intention}
                    edits.append({"op": "insert", **child, "priority": new})
        return edits

    def write(self, tree: Tree, node: Node) -> str | None:
        """First each value of the node's own knob, and then its companions around the best."""
        knob = self._by_intention.get(node.intention)
        stages = [(tree.start_of(node), [knob])]
        if node.best and knob is not None:
            companions = self._transformations[knob].companions
            stages.append((node.best, [self._by_knob[name] for name in companions]))
        beliefs, tried = self._beliefs(tree), self._tried(tree)
        for start, knobs in stages:
            point = self._point(start.program)
            changes = [p for k in knobs for p in self._turns(point, k) if p not in tried]
            if changes:
                return self._program(
                    start.program, max(changes, key=lambda p: beliefs.hope(point, p))
                )
        return None

    def _point(self, program: str) -> Point:
        if program not in self._points:
            self._points[program] = tuple(t.value_in(program) for t in self._transformations)
        return self._points[program]

    def _program(self, program: str, point: Point) -> str:
        for transformation, value in zip(self._transformations, point, strict=True):
            program = program if value is None else transformation.applied(program, value)
        return program

    def _turns(self, point: Point, knob: int | None) -> Iterator[Point]:
        """A journal from another release may have knobs and intentions that this one has not."""
        if knob is not None and point[knob] is not None:
            for value in self._transformations[knob].values:
                yield (*point[:knob], value, *point[knob + 1 :])

    def _tried(self, tree: Tree) -> set[Point]:
        return {self._point(attempt.program) for attempt in [tree.root, *tree.attempts]}

    def _evidence(self, tree: Tree) -> list[Attempt]:
        return tree.ranking()

    def _beliefs(self, tree: Tree) -> "_Beliefs":
        scores = {self._point(a.program): _score(a) for a in self._evidence(tree)}
        return _Beliefs(self._transformations, self._point(tree.root.program), scores, self._seed)


def _score(attempt: Attempt) -> float:
    return math.log(attempt.verdict.speedup or 1)


class _Beliefs:
    """Bayesian linear regression, for the effect of each value that the root does not have."""

    def __init__(
        self,
        transformations: Sequence[Transformation],
        root: Point,
        scores: dict[Point, float],
        seed: int,
    ) -> None:
        self._columns: dict[tuple[int, str | None], int] = {}
        spreads: list[float] = []
        for knob, transformation in enumerate(transformations):
            for place, value in enumerate(v for v in transformation.values if v != root[knob]):
                self._columns[knob, value] = len(spreads)
                spreads.append(math.hypot(transformation.worth * 0.9**place, _DOUBT))
        spread = np.array(spreads) * np.random.default_rng(seed).lognormal(0, 0.25, len(spreads))
        x = np.array([self._features(point) for point in scores]).reshape(-1, len(spreads))
        self._covariance = np.linalg.inv(np.diag(spread**-2) + x.T @ x / _SCATTER**2)
        self._mean = self._covariance @ x.T @ np.array(list(scores.values())) / _SCATTER**2

    def _features(self, point: Point) -> np.ndarray:
        features = np.zeros(len(self._columns))
        features[[self._columns[key] for key in enumerate(point) if key in self._columns]] = 1
        return features

    def hope(self, start: Point, end: Point) -> float:
        """The gain that is one standard deviation above the expected."""
        change = self._features(end) - self._features(start)
        return float(change @ self._mean + math.sqrt(change @ self._covariance @ change))
