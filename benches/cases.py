"""Runs the named cases of `features.py` and the programs like it, by the method of `compare.py`."""

import sys
from collections.abc import Callable

import torch

import command
import contest
import peers
import timing
from results import WRONG
from timing import Call

# The first is the measure of the others.
Contenders = dict[str, Call]
# What makes each case's contenders, and from what size.
Cases = dict[str, tuple[Callable[[str, int], Contenders], int]]
ROUNDS = 40


def measure(contenders: Contenders, are_rivals: bool) -> tuple[str, bool]:
    """The times as text, and whether the case has failed.

    Rivals must give the same result, but any of them except the first may decline.
    """
    failures: dict[str, str] = {}
    results = contest.attempt(contenders, lambda call: call(), failures)
    if are_rivals:
        failures |= dict.fromkeys(contest.outliers(results), WRONG)
    del results
    graphs = contest.attempt(contenders, timing.Replay, failures)
    times = timing.race({who: graph.round for who, graph in graphs.items()}, ROUNDS)
    first = next(iter(contenders))
    parts = [f"{who} {us:.1f} µs ({us / times.get(first, torch.nan):.3f})" for who, us in times.items()]
    parts += [f"{who} not timed ({why})" for who, why in failures.items()]
    has_failed = (first in failures or WRONG in failures.values()) if are_rivals else bool(failures)
    return ", ".join(parts), has_failed


def main(cases: Cases, are_rivals: bool = False) -> int:
    words = sys.argv[1:] or [""]
    chosen = {name: case for name, case in cases.items() if any(word in name for word in words)}
    if not chosen:
        sys.exit(f"give parts of these names, or nothing for all: {', '.join(cases)}")
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU; run this on a machine that has one")
    print(command.setting(), *peers.absences() if are_rivals else [], sep="\n")
    contest.prepare()
    status = 0
    for name, (make, size) in chosen.items():
        text, has_failed = measure(make("cuda", size), are_rivals)
        print(f"{name}: {text}", flush=True)
        status |= has_failed
    return status
