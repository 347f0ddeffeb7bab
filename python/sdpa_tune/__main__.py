"""The `sdpa-tune` command and `python -m sdpa_tune`, which are the same. `run` is Python's alone."""

import signal
import sys

from sdpa_tune import _native


def main() -> int:
    arguments = sys.argv[1:]
    if arguments[:1] == ["run"]:
        from sdpa_tune._run import run

        run(arguments[1:])
        return 0
    # Python's handler would only take note of Ctrl-C, until the command returned.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    status = _native.command_line([sys.executable, "-m", "sdpa_tune"], ["sdpa-tune", *arguments])
    if arguments in (["-h"], ["--help"], ["help"]):
        print("\nTo run a PyTorch script on these kernels, see `sdpa-tune run --help`.")
    return status


if __name__ == "__main__":
    sys.exit(main())
