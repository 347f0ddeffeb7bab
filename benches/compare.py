"""Times sdpa-tune beside PyTorch's attention back ends, on the same tensors in one run.

    python benches/compare.py --flex --json results.json
    python benches/compare.py --report results.json --svg results.svg    # needs no GPU

Each contender's whole call, with any pass over the mask, is captured in a CUDA graph. The graphs take
turns in shuffled rounds of 4 ms, and the mean counts. A contender whose result differs from the others'
is not timed. The group `small` is also called eagerly, by the wall clock. The exit status is 1 if
sdpa-tune failed on any line.
"""

import argparse
import importlib.util
import os
import re
import shlex
import sys
import warnings
from pathlib import Path

from results import OURS, Results


def compare(parser: argparse.ArgumentParser, options: argparse.Namespace) -> Results:
    if not all(map(importlib.util.find_spec, ("torch", "sdpa_tune"))):
        parser.error("this needs PyTorch and sdpa-tune; install them with `pip install '.[torch]'`")
    import torch

    import contest
    import sdpa_tune
    from workloads import GROUPS

    everything = [(group, *line) for group, lines in GROUPS.items() for line in lines.items()]
    chosen = [it for it in everything if options.only.search(f"{it[0]}/{it[1]}")]
    if not chosen:
        parser.error(f"--only matches no line; the groups are {', '.join(GROUPS)}")
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; only --report works without one")
    # A call that went to PyTorch must not pass for ours.
    os.environ["SDPA_TUNE_STRICT"] = "1"
    # PyTorch explains at length each time that a back end declines.
    warnings.simplefilter("ignore", UserWarning)

    cudnn = torch.backends.cudnn.version() or 0
    versions = f"PyTorch {torch.__version__}, cuDNN {cudnn // 10000}.{cudnn // 100 % 100}"
    setting = f"{torch.cuda.get_device_name()}, {versions}, sdpa-tune {sdpa_tune.__version__}"
    results = Results(setting, shlex.join(["python", "benches/compare.py", *sys.argv[1:]]))
    print(f"{setting}\nCompiling the kernels of {len(chosen)} lines", file=sys.stderr)
    contest.compile_kernels([workload for _, _, workload in chosen], "cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for group, name, workload in chosen:
            flex = options.flex and group == "masks"
            results.lines.append(contest.measure(group, name, workload, "cuda", flex, options.rounds))
            print(results.lines[-1], file=sys.stderr)
            if options.json:
                results.save(options.json)
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", metavar="REGEX", default="", help="the lines whose group/name it matches")
    parser.add_argument(
        "--flex",
        action="store_true",
        help="also FlexAttention on the masks, with its block mask built beforehand and untimed",
    )
    parser.add_argument("--rounds", metavar="N", type=int, default=40, help="of each contender; default: 40")
    parser.add_argument("--json", metavar="FILE", type=Path, help="save every figure, after each line")
    parser.add_argument("--report", metavar="FILE", type=Path, help="read saved figures, and time nothing")
    parser.add_argument("--svg", metavar="FILE", type=Path, help="plot the speedups; needs matplotlib")
    options = parser.parse_args()
    try:
        options.only = re.compile(options.only)
    except re.error as cause:
        parser.error(f"--only is not a regular expression: {cause}")
    if options.rounds < 1:
        parser.error(f"--rounds is {options.rounds}; give 1 or more")
    if options.svg and importlib.util.find_spec("matplotlib") is None:
        parser.error("--svg needs matplotlib; install it with `pip install matplotlib`")
    for path in (options.json, options.svg):
        if path and (path.is_dir() or not path.parent.is_dir()):
            parser.error(f"cannot write {path}; name a file in a folder that exists")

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
    return int(any(OURS in line.failures for line in results.lines))


if __name__ == "__main__":
    sys.exit(main())
