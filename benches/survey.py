"""Times sdpa-tune beside PyTorch's back ends on problems drawn at random, to find where it loses.

    python benches/survey.py --seed 7 --json survey.json --suite losses.toml
    python benches/survey.py --seed 7 --list    # needs no GPU

The method is that of compare.py, whose --report reads what --json saves. A line that fails is reported,
and the run goes on. The exit status is 1 if sdpa-tune failed on a line, a line could not be run, or the
suite could not be written.
"""

import os
import sys
from argparse import ArgumentParser, Namespace
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path

import torch

import command
import contest
import draws
from results import EVERYONE, Line, Results
from sdpa_tune import Error
from sdpa_tune._native import Recorder
from sdpa_tune.torch import _recorder, kernel_family
from worker import Worker, WorkerError
from workloads import Workload

# By group and name.
Lines = dict[tuple[str, str], Workload]

DEVICE = "cuda"
# They use the instructions that `portable` does, where cuDNN has others on a newer GPU.
PORTABLE_OPPONENTS = ("flash", "efficient")
# A worker counts as hanging after the first, and the second for each line that it was given.
PATIENCE_S, LINE_S = 120, 15


def choose(options: Namespace) -> Lines:
    drawn = draws.draw(options.seed)
    if options.family:
        # On any GPU, decoding has a family of its own.
        drawn = (it for it in drawn if it[0] != "decoding" and draws.flash_takes(it[2]))
    first = islice(drawn, options.count)
    return {(group, name): it for group, name, it in first if options.only.search(f"{group}/{name}")}


def survey(lines: Lines, options: Namespace, worker: Worker) -> Results:
    results = command.begin(len(lines))
    if options.family:
        results.setting += f", `{options.family}` beside only {' and '.join(PORTABLE_OPPONENTS)}"
    try:
        worker.call(partial(_compile, list(lines.values()), options.family), _limit(len(lines)))
    except WorkerError as cause:
        print(f"Compiling stopped, and each line will compile what it lacks: {cause}", file=sys.stderr)
    # Compiling ignores failures, and one may have been a fault.
    worker.close()
    for (group, name), workload in lines.items():
        try:
            line = worker.call(partial(_time, group, name, workload, options), _limit(1))
        except WorkerError as cause:
            line = Line(group, name, workload.flops(), failures={EVERYONE: str(cause)})
        if line.speedup is None:
            worker.close()
        command.add_line(results, line, options.json)
    return results


def write_suite(path: Path, lines: Lines, results: Results, worker: Worker) -> bool:
    """Whether all the losing lines are in it."""
    losses = [lines[it.group, it.name] for it in results.lines if it.speedup and it.speedup < 1]
    if not losses:
        print(f"No line lost, so nothing was added to {path}", file=sys.stderr)
        return True
    # The recorder sees a call only when it is first planned.
    worker.close()
    try:
        worker.call(partial(_record, path, losses), _limit(len(losses)))
    except WorkerError as cause:
        print(f"{path} lacks some of the losing lines: {cause}", file=sys.stderr)
        return False
    print(f"Tune the losing lines with `sdpa-tune --suite {path}`", file=sys.stderr)
    return True


def _limit(lines: int) -> int:
    return PATIENCE_S + LINE_S * lines


# The worker runs these three.


def _compile(workloads: list[Workload], family: str | None) -> None:
    with kernel_family(family):
        contest.compile_kernels(workloads, DEVICE, threads=len(os.sched_getaffinity(0)))


def _time(group: str, name: str, workload: Workload, options: Namespace) -> Line:
    opponents = PORTABLE_OPPONENTS if options.family else contest.PYTORCH
    with kernel_family(options.family):
        return contest.measure(group, name, workload, DEVICE, options.rounds, opponents)


def _record(path: Path, workloads: list[Workload]) -> None:
    _recorder.record_to(path)
    for workload in workloads:
        contest.run_ours(workload, DEVICE)


def arguments() -> ArgumentParser:
    parser = command.parser(__doc__, rounds=12)
    add = parser.add_argument
    add("--seed", metavar="N", type=int, default=0, help="default: 0")
    add("--count", metavar="N", type=command.count, default=100, help="drawn, before --only; default: 100")
    add(
        "--family",
        choices=["portable"],
        help="force it, and race only the flash and memory-efficient back ends, on what flash takes",
    )
    add("--suite", metavar="FILE", type=command.writable, help="add the losing lines to it, for tuning")
    add("--list", action="store_true", help="print the lines, and time nothing")
    return parser


def main() -> int:
    parser = arguments()
    options = parser.parse_args()
    lines = choose(options)
    if not lines:
        parser.error("--only matches no line; see them with --list alone, or raise --count")
    if options.list:
        print(*map("/".join, lines), sep="\n")
        return 0
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; only --list works without one")
    if options.suite and options.suite.exists():
        try:
            # Another kind of file is refused now, and not after the run.
            Recorder(options.suite)
        except Error as cause:
            parser.error(str(cause))
    with closing(Worker(contest.prepare)) as worker:
        results = survey(lines, options, worker)
        is_written = options.suite is None or write_suite(options.suite, lines, results, worker)
    print(results.markdown())
    return int(results.has_failed() or not is_written)


if __name__ == "__main__":
    sys.exit(main())
