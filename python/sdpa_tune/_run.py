"""`python -m sdpa_tune run`: an unchanged script, patched."""

import argparse
import atexit
import builtins
import importlib.util
import multiprocessing
import os
import runpy
import sys
from pathlib import Path
from types import ModuleType

from sdpa_tune._errors import Error


def run(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m sdpa_tune run",
        description="Runs a PyTorch script with its attention on sdpa-tune's kernels, and counts the calls.",
        allow_abbrev=False,
    )
    parser.add_argument("--always", action="store_true", help="even where it narrows PyTorch to one back end")
    parser.add_argument(
        "--allow-fp8", action="store_true", help="round long inference calls to fp8, for speed"
    )
    parser.add_argument(
        "--record", metavar="FILE", type=Path, help="add its shapes to this suite, for tuning"
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="the script is a module's name")
    parser.add_argument("script", nargs=argparse.PARSER, help="the script, and its arguments")
    options = parser.parse_args(arguments)
    script = options.script[0]
    if not options.is_module and not os.path.exists(script):
        parser.error(f"there is no script `{script}`; for a module, put -m before its name")
    if importlib.util.find_spec("torch") is None:
        parser.error("PyTorch is not installed; install it with `pip install torch`")
    try:
        Session(options.always, options.allow_fp8, options.record and options.record.absolute())
    except Error as cause:
        parser.error(str(cause))

    sys.argv[:] = options.script
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[0] = os.getcwd() if options.is_module else os.path.dirname(os.path.realpath(script))
    if options.is_module:
        runpy.run_module(script, run_name="__main__", alter_sys=True)
    elif script.endswith(".py"):
        _run_source(os.path.abspath(script))
    else:
        runpy.run_path(script, run_name="__main__")


def _run_source(path: str) -> None:
    """As Python does and `runpy` does not: `__file__` is absolute, and `__main__` lasts until the exit."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__file__=path, __builtins__=builtins)
    exec(compile(Path(path).read_bytes(), path, "exec"), vars(main))


class Session:
    """Patches this process for good, and those that it starts through `multiprocessing`."""

    def __init__(self, always: bool, allow_fp8: bool, record: Path | None) -> None:
        from sdpa_tune.torch import _recorder, patch

        if record is not None:
            _recorder.record_to(record)
        patch(always=always, allow_fp8=allow_fp8)
        atexit.register(_report)
        self._arguments = (always, allow_fp8, record)
        # A spawned process unpickles its parent's configuration before it runs its target.
        multiprocessing.current_process()._config["sdpa_tune"] = self  # type: ignore[attr-defined]

    def __reduce__(self) -> tuple[object, ...]:
        return Session, self._arguments


def _report() -> None:
    from sdpa_tune.torch import stats

    counts = stats()
    # Workers that only load data have nothing to say.
    if counts.served or counts.handed_over or multiprocessing.parent_process() is None:
        rank = f"[rank {os.environ['RANK']}] " if "RANK" in os.environ else ""
        sys.stderr.write(f"{rank}{counts}\n")
