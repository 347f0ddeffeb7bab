"""Times whole models with and without sdpa-tune, on the same random weights and inputs.

    python benches/models.py --json models.json
    python benches/models.py --list    # needs no GPU

The baseline is a model's default back end in transformers, or unpatched PyTorch, and ours is `register()`
or `patch()`. Nothing is compiled or captured, and a training step has no optimizer. After two steps each,
the sides take turns in shuffled rounds of one step, by the wall clock, and the mean counts. A line that
fails, or whose outputs or gradients differ between the sides, is reported, and the run goes on. The exit
status is then 1.
"""

import gc
import json
import os
import sys
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path

import torch
import transformers
from torch import Tensor

import command
import timing
from jobs import JOBS, Job, Side
from results import OURS, cause_of, table_head, table_row
from sdpa_tune.torch import stats

# Relative to a result's norm. Rounding to bfloat16 alone moves a gradient by a few percent.
MOST_DIFFERENCE = 0.1
SAMPLED_ELEMENTS = 1 << 18
HEADER = [
    "Line",
    "Work",
    "Baseline",
    "Theirs (ms)",
    "Ours (ms)",
    "Speedup",
    "Peak GiB, theirs",
    "Ours",
    "Difference",
]


@dataclass
class Outcome:
    name: str
    work: str
    # These two are by side, the baseline first. The peak includes the weights.
    step_ms: dict[str, float] = field(default_factory=dict)
    peak_gib: dict[str, float] = field(default_factory=dict)
    # The largest among the outputs and gradients.
    difference: float | None = None
    failure: str | None = None

    def cells(self) -> list[str]:
        figures = [""] * 6
        if self.step_ms:
            (baseline, theirs), (_, ours) = self.step_ms.items()
            figures = [baseline, f"{theirs:.1f}", f"{ours:.1f}", f"{theirs / ours:.2f}"]
            figures += [f"{it:.1f}" for it in self.peak_gib.values()]
        verdict = f"**Failed**: {self.failure}" if self.failure else f"{self.difference:.1%}"
        return [f"`{self.name}`", self.work, *figures, verdict]


def measure(name: str, job: Job, device: str, rounds: int) -> Outcome:
    outcome = Outcome(name, str(job))
    try:
        # A model has cycles, and the last line's would count towards this one's peak.
        gc.collect()
        torch.cuda.empty_cache()
        torch.manual_seed(0)
        sides, samples = job.sides(device), []
        for who, side in sides.items():
            sample, outcome.peak_gib[who], served = _first_step(side)
            samples.append(sample)
            if who == OURS and not served:
                outcome.failure = "no call reached sdpa-tune"
        errors = [torch.dist(theirs, ours) / theirs.norm() for theirs, ours in zip(*samples, strict=True)]
        outcome.difference = torch.stack(errors).max().item()
        # NaN fails too.
        if not outcome.difference <= MOST_DIFFERENCE:
            outcome.failure = f"the results differ by {outcome.difference:.1%}"
        outcome.step_ms = timing.race({who: partial(_step_ms, side) for who, side in sides.items()}, rounds)
    except Exception as cause:
        outcome.failure = cause_of(cause)
    return outcome


def _first_step(side: Side) -> tuple[list[Tensor], float, int]:
    """A sample of each result, the peak of memory in GiB, and how many calls we served."""
    with side() as step:
        stats(reset=True)
        torch.cuda.reset_peak_memory_stats()
        results = step()
    peak = torch.cuda.max_memory_allocated() / 2**30
    # An odd stride visits many columns.
    samples = [it.flatten()[:: it.numel() // SAMPLED_ELEMENTS | 1].float().cpu() for it in results]
    return samples, peak, stats().served


def _step_ms(side: Side) -> float:
    with side() as step:
        return timing.wall_us(step) / 1000


def run(jobs: dict[str, Job], device: str, rounds: int, saved: Path | None) -> list[Outcome]:
    """Each line is printed and saved at once, so that a run which is cut short keeps what it has."""
    setting, typed = f"{command.setting()}, transformers {transformers.__version__}", command.as_typed()
    print(f"`{typed}` on {setting}.\n\n{table_head(HEADER)}", flush=True)
    outcomes = []
    for name, job in jobs.items():
        outcomes.append(measure(name, job, device, rounds))
        print(table_row(outcomes[-1].cells()), flush=True)
        if saved:
            figures = {"setting": setting, "command": typed, "lines": list(map(asdict, outcomes))}
            saved.write_text(json.dumps(figures, indent=1) + "\n")
    return outcomes


def main() -> int:
    parser = command.parser(__doc__, rounds=4)
    parser.add_argument("--list", action="store_true", help="print the lines, and time nothing")
    options = parser.parse_args()
    chosen = {name: job for name, job in JOBS.items() if options.only.search(name)}
    if not chosen:
        parser.error("--only matches no line; see them with --list alone")
    if options.list:
        print(*(f"{name}: {job}" for name, job in chosen.items()), sep="\n")
        return 0
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; only --list works without one")
    # A call that went to PyTorch must not pass for ours.
    os.environ["SDPA_TUNE_STRICT"] = "1"
    # Compiling ahead would compete with the steps that the host bounds.
    os.environ.setdefault("SDPA_TUNE_COMPILE_THREADS", "0")
    return int(any(it.failure for it in run(chosen, "cuda", options.rounds, options.json)))


if __name__ == "__main__":
    sys.exit(main())
