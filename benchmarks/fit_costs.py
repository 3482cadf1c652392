"""Fits the constants of the GPU planner's models to the times from `sweep_tiles.py`.

    python benchmarks/fit_costs.py times.jsonl

It rewrites them in `costs.py`, and reports how much longer the choice takes than the best tiling.
"""

import collections
import json
import re
import sys
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from scipy.optimize import least_squares

import tilequant as tq
from sweep_tiles import H100, parsed
from tilequant_kernels.cuda.gemm import configs, costs, planning
from tilequant_kernels.planning.problem import Problem
from tilequant_kernels.storage.base import RangeFlags

SOURCE = Path(costs.__file__)
CONSTANT = re.compile(r"^(\w+) = (\d[\d.e-]*)", re.MULTILINE)
# Counts, and times of the kernels that a Hopper card never chooses.
FIXED = "CLUSTER_WASTE", "BYTES_PER_MICROSECOND", "LOAD_ROW", "MMA_ROW_TOKEN", "LARGE_M_"
NAMES = [name for name, _ in CONSTANT.findall(SOURCE.read_text()) if not name.startswith(FIXED)]
STEP = 1e-4
INDIFFERENCE = 0.02  # a share of the time: the fit takes a choice this close as a toss-up

Race = dict[configs.Tiling, float]  # microseconds


def races_in(path: str) -> dict[tuple[str, Problem], Race]:
    races = collections.defaultdict(dict)
    for entry in map(json.loads, Path(path).read_text().splitlines()):
        if "tiling" in entry:
            config, split_k, _, *rest = entry["tiling"]
            tiling = configs.Tiling(getattr(configs, entry["config"])(*config), split_k, (), *rest)
            problem = Problem(*entry["problem"], parsed(entry["case"])[1])
            races[entry["case"], problem][tiling] = 1e6 * entry["seconds"]
    return {key: kept for key, race in races.items() if (kept := _still_offered(*key, race))}


def _still_offered(case: str, problem: Problem, race: Race) -> Race:
    name, _, x_type = parsed(case)
    scheme = tq.FORMATS[name].scheme
    offered = planning.tensor_core_tilings(H100, scheme, problem, RangeFlags(), x_type)
    return {tiling: race[tiling] for tiling in offered if tiling in race}


def predicted(case: str, problem: Problem, race: Race) -> np.ndarray:
    scheme = tq.FORMATS[parsed(case)[0]].scheme
    return np.array([costs.microseconds(H100, scheme, problem, tiling) for tiling in race])


def misfits(logarithms: np.ndarray, races: dict) -> np.ndarray:
    """The errors for the tilings that are nearly the best, and what each choice would lose.

    The models are plain arithmetic, so they take a column of `logarithms` for each trial.
    """
    vars(costs).update(zip(NAMES, np.exp(logarithms), strict=True))
    found = []
    for key, race in races.items():
        times, guesses = np.array([*race.values()])[:, None], predicted(*key, race)
        losses, chances = (
            np.log(times / times.min()),
            (guesses.min(0) / guesses) ** (1 / INDIFFERENCE),
        )
        found.append(np.log(guesses / times) * np.exp(-2 * losses) / len(times) ** 0.5)
        found.append([3 * (chances * losses).sum(0) / chances.sum(0)])
    return np.concatenate(found)


def fitted(races: dict) -> np.ndarray:
    def slopes(at: np.ndarray, races: dict) -> np.ndarray:
        trials = misfits(at[:, None] + STEP * np.eye(len(at), len(at) + 1), races)
        return (trials[:, :-1] - trials[:, -1:]) / STEP

    start = np.log([getattr(costs, name) for name in NAMES])
    fit = least_squares(
        lambda at, races: misfits(at[:, None], races)[:, 0],
        start,
        slopes,
        (start - 4, start + 4),
        max_nfev=30,
        args=(races,),
    )
    return np.exp(fit.x)


def report(races: dict) -> None:
    regrets = collections.defaultdict(list)
    for (case, problem), race in races.items():
        times = [*race.values()]
        regret = times[predicted(case, problem, race).argmin()] / min(times)
        regrets[case, "M > 16" if problem.m > 16 else "M <= 16"].append(regret)
    for label, found in regrets.items():
        print(
            *label, f"takes {geometric_mean(found):.3f} of the best, and {max(found):.2f} at worst"
        )


def main(path: str) -> None:
    races = races_in(path)
    values = {name: float(f"{value:.3g}") for name, value in zip(NAMES, fitted(races), strict=True)}
    vars(costs).update(values)
    text = CONSTANT.sub(lambda at: f"{at[1]} = {values.get(at[1], at[2])}", SOURCE.read_text())
    SOURCE.write_text(text)
    report(races)


if __name__ == "__main__":
    main(*sys.argv[1:])
