"""Replays each way of searching on the table that measure.py made. It needs `optuna`.

Every method is given the shipped kernel for nothing, and pays for no point twice.
"""

import argparse
import contextlib
import functools
import itertools
import json
import random
from collections.abc import Callable
from pathlib import Path

import numpy as np
import optuna

from jax_uccl_ep.tune._catalogue import Catalogue
from jax_uccl_ep.tune._search import Search
from jax_uccl_ep.tune._task import Task
from jax_uccl_ep.tune._transformations import transformations
from jax_uccl_ep.tune._tree import Attempt, Tree, Verdict

Point = tuple[str, ...]

TABLE = json.loads(Path(__file__).with_name("timings.json").read_text())
KNOBS: dict[str, list[str]] = TABLE["knobs"]
ROOT: Point = tuple(TABLE["root"])
VERDICTS = {
    point: Verdict(speedup=speedup, noise=noise)
    for point, speedup, noise in zip(
        itertools.product(*KNOBS.values()), TABLE["speedups"], TABLE["noises"], strict=True
    )
} | {ROOT: Verdict(speedup=1.0)}

POPULATION, TOURNAMENT = 12, 3
MOST_PROPOSALS = 20  # For each evaluation, so that a method that only repeats itself ends.


class SpentError(Exception):
    pass


class Meter:
    def __init__(self, budget: int) -> None:
        self.budget, self.seen, self._proposals = budget, {ROOT: 1.0}, 0

    def __call__(self, point: Point) -> float:
        self._proposals += 1
        if len(self.seen) > self.budget or self._proposals > MOST_PROPOSALS * self.budget:
            raise SpentError
        return self.seen.setdefault(point, VERDICTS[point].speedup or 0)

    def curve(self) -> np.ndarray:
        """The best after 0, 1, ... evaluations."""
        best = np.maximum.accumulate(list(self.seen.values()))
        return np.pad(best, (0, self.budget + 1 - len(best)), "edge")


class Frozen(Catalogue):
    """Learns nothing of what a knob is worth. A node still inherits its parent's measurement."""

    def _evidence(self, tree: Tree) -> list[Attempt]:
        return []


def k_search(
    meter: Meter, seed: int, patience: int = 7, author: type[Catalogue] = Catalogue
) -> None:
    knobs = transformations(Task(**TABLE["task"]))
    assert {knob.knob: list(knob.values) for knob in knobs} == KNOBS, "measure the space again"

    def evaluate(program: str) -> Verdict:
        point = tuple(knob.value_in(program) or "" for knob in knobs)
        meter(point)
        return VERDICTS[point]

    root = "".join(f" {knob} = 0;" for knob in KNOBS)
    for knob, value in zip(knobs, ROOT, strict=True):
        root = knob.applied(root, value)
    tree = Tree(root, VERDICTS[ROOT])
    Search(tree, author(knobs, seed), evaluate, patience=patience).run(meter.budget)


def at_random(meter: Meter, seed: int) -> None:
    for point in random.Random(seed).sample(list(VERDICTS), len(VERDICTS)):
        meter(point)


def evolution(meter: Meter, seed: int) -> None:
    """Steady state, with tournaments, uniform crossover and one mutation on average."""
    draw = random.Random(seed)
    for point in draw.sample(list(VERDICTS), POPULATION - 1):
        meter(point)
    while True:
        population = sorted(meter.seen, key=meter.seen.__getitem__)[-POPULATION:]
        parents = [population[max(draw.sample(range(len(population)), TOURNAMENT))] for _ in "ab"]
        meter(
            tuple(
                draw.choice(values if draw.random() < 1 / len(KNOBS) else genes)
                for values, *genes in zip(KNOBS.values(), *parents, strict=True)
            )
        )


def tpe(meter: Meter, seed: int) -> None:
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed))
    study.enqueue_trial(dict(zip(KNOBS, ROOT, strict=True)))
    while True:
        trial = study.ask()
        point = tuple(str(trial.suggest_categorical(*knob)) for knob in KNOBS.items())
        study.tell(trial, meter(point))


METHODS: dict[str, Callable[[Meter, int], None]] = {
    "K-Search, K = 7": k_search,
    "K-Search, frozen priorities": functools.partial(k_search, author=Frozen),
    "K-Search, K = 1": functools.partial(k_search, patience=1),
    "Evolutionary": evolution,
    "Optuna's TPE": tpe,
    "Random": at_random,
}


def curve(method: Callable[[Meter, int], None], budget: int, seed: int) -> np.ndarray:
    meter = Meter(budget)
    with contextlib.suppress(SpentError):
        method(meter, seed)
    return meter.curve()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=int, default=120)
    parser.add_argument("--seeds", type=int, default=30)
    arguments = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    budget, seeds = arguments.budget, range(1, arguments.seeds + 1)
    curves = {
        name: np.array([curve(method, budget, seed) for seed in seeds])
        for name, method in METHODS.items()
    }
    goal, speedups = curves["Evolutionary"][:, -1].mean(), TABLE["speedups"]
    print(f"{len(speedups)} points: {np.percentile(speedups, [0, 50, 99, 100])} at 0, 50, 99, 100%")
    print(f"The goal is {goal:.4f}x, which {np.sum(np.array(speedups) >= goal)} points reach.\n")
    marks = [budget // 8, budget // 4, budget // 2, budget]
    print(f"| Method | {' | '.join(map(str, marks))} | Mean reaches the goal | Seeds, by half |")
    print("|---" * (len(marks) + 3) + "|")
    for name, runs in curves.items():
        mean, error = runs.mean(0), runs.std(0, ddof=1) / np.sqrt(len(runs))
        cells = [f"{mean[mark]:.3f} ± {error[mark]:.3f}" for mark in marks]
        reached = np.flatnonzero(mean >= goal - 1e-9)
        cells.append(str(reached[0]) if len(reached) else "never")
        print(f"| {name} | {' | '.join(cells)} | {np.sum(runs[:, budget // 2] >= goal)} |")


if __name__ == "__main__":
    main()
