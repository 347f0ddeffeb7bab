"""What the programs' command lines share. Importing it needs no PyTorch."""

import re
import shlex
import sys
from argparse import ArgumentParser, ArgumentTypeError, RawTextHelpFormatter
from pathlib import Path

from results import Line, Results


def parser(description: str, rounds: int) -> ArgumentParser:
    made = ArgumentParser(description=description, formatter_class=RawTextHelpFormatter)
    add = made.add_argument
    add("--only", metavar="REGEX", type=_pattern, default="", help="the lines whose group/name it matches")
    add("--rounds", metavar="N", type=count, default=rounds, help=f"of each contender; default: {rounds}")
    add("--json", metavar="FILE", type=writable, help="save every figure, after each line")
    return made


def count(text: str) -> int:
    if int(text) < 1:
        raise ArgumentTypeError(f"it is {text}; give 1 or more")
    return int(text)


def writable(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise ArgumentTypeError(f"cannot write {path}; name a file in a folder that exists")
    return path


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as cause:
        raise ArgumentTypeError(f"not a regular expression: {cause}") from None


def setting() -> str:
    """This machine's GPU, and the versions."""
    import torch

    import sdpa_tune

    cudnn = torch.backends.cudnn.version() or 0
    versions = f"PyTorch {torch.__version__}, cuDNN {cudnn // 10000}.{cudnn // 100 % 100}"
    return f"{torch.cuda.get_device_name()}, {versions}, sdpa-tune {sdpa_tune.__version__}"


def as_typed() -> str:
    return shlex.join(["python", f"benches/{Path(sys.argv[0]).name}", *sys.argv[1:]])


def begin(lines: int) -> Results:
    """Announces a run on this machine's GPU."""
    results = Results(setting(), as_typed())
    print(f"{results.setting}\nCompiling the kernels of {lines} lines", file=sys.stderr)
    return results


def add_line(results: Results, line: Line, json: Path | None) -> None:
    """Saved at once, so that a run which is cut short keeps what it has."""
    results.lines.append(line)
    print(line, file=sys.stderr)
    if json:
        results.save(json)
