"""Times sdpa-tune beside PyTorch's attention back ends, on the same tensors in one run.

    python benches/compare.py --flex --json results.json
    python benches/compare.py --report results.json --svg results.svg    # needs no GPU

FlashAttention-3 and FlashInfer race too, where they can be imported and serve the call.
Each contender's whole call, with any pass over the mask, is captured in a CUDA graph. The graphs take
turns in shuffled rounds of 4 ms, and the mean counts. A contender whose result differs from the others'
is not timed. The group `small` is also called eagerly, by the wall clock. The exit status is 1 if
sdpa-tune failed on any line.
"""

import argparse
import importlib.util
import sys
from pathlib import Path

import command
from results import FLEX, LIBRARIES, Results


def compare(parser: argparse.ArgumentParser, options: argparse.Namespace) -> Results:
    if not all(map(importlib.util.find_spec, ("torch", "sdpa_tune"))):
        parser.error("this needs PyTorch and sdpa-tune; install them with `pip install '.[torch]'`")
    import torch

    import contest
    import peers
    from workloads import GROUPS

    everything = [(group, *line) for group, lines in GROUPS.items() for line in lines.items()]
    chosen = [it for it in everything if options.only.search(f"{it[0]}/{it[1]}")]
    if not chosen:
        parser.error(f"--only matches no line; the groups are {', '.join(GROUPS)}")
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; only --report works without one")
    results = command.begin(len(chosen))
    results.absences = peers.absences()
    contest.prepare()
    contest.compile_kernels([workload for _, _, workload in chosen], "cuda")
    torch.cuda.synchronize()
    for group, name, workload in chosen:
        opponents = [*contest.PYTORCH, *LIBRARIES] + [FLEX] * (options.flex and group == "masks")
        line = contest.measure(group, name, workload, "cuda", options.rounds, opponents)
        command.add_line(results, line, options.json)
    return results


def main() -> int:
    parser = command.parser(__doc__, rounds=40)
    parser.add_argument(
        "--flex",
        action="store_true",
        help="also FlexAttention on the masks, with its block mask built beforehand and untimed",
    )
    parser.add_argument("--report", metavar="FILE", type=Path, help="read saved figures, and time nothing")
    parser.add_argument("--svg", metavar="FILE", type=command.writable, help="plot them; needs matplotlib")
    options = parser.parse_args()
    if options.svg and importlib.util.find_spec("matplotlib") is None:
        parser.error("--svg needs matplotlib; install it with `pip install matplotlib`")

    if options.report:
        try:
            results = Results.load(options.report)
        except (OSError, ValueError, LookupError, TypeError) as cause:
            parser.error(f"cannot read {options.report} ({cause!r}); give a file that --json wrote")
    else:
        results = compare(parser, options)
    print(results.markdown())
    if options.svg:
        results.plot(options.svg)
    return int(results.has_failed())


if __name__ == "__main__":
    sys.exit(main())
