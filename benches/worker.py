"""Runs functions in another process. A kernel that faults or hangs spoils its process for all later work."""

import multiprocessing
import signal
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import TypeVar

from results import cause_of

Result = TypeVar("Result")


class WorkerError(Exception):
    """A function raised, took too long, or took its process with it."""


class Worker:
    """Its process starts on demand, and calls `prepare` first. One that has failed is never used again."""

    def __init__(self, prepare: Callable[[], object]) -> None:
        self._prepare = prepare
        self._running: tuple[BaseProcess, Connection] | None = None

    def call(self, function: Callable[[], Result], seconds: float) -> Result:
        process, pipe = self._running = self._running or self._start()
        result: Result
        try:
            pipe.send(function)
            if pipe.poll(seconds):
                failure, result = pipe.recv()
                if failure is None:
                    return result
            else:
                failure = f"it did not end within {seconds:g} s"
        except (EOFError, ConnectionError):
            process.join(seconds)
            failure = f"its process ended with status {process.exitcode}"
        self.close()
        raise WorkerError(failure)

    def close(self) -> None:
        """A later call starts a new process."""
        if self._running:
            (process, pipe), self._running = self._running, None
            process.kill()
            process.join()
            pipe.close()

    def _start(self) -> tuple[BaseProcess, Connection]:
        # CUDA does not survive a fork.
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, self._prepare))
        process.start()
        # Or the pipe would stay open after the process has died.
        theirs.close()
        return process, ours


def _serve(pipe: Connection, prepare: Callable[[], object]) -> None:
    # Ctrl-C is for the parent, which then ends this process.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with suppress(EOFError, ConnectionError):
        function = pipe.recv()
        try:
            prepare()
            while True:
                pipe.send((None, function()))
                function = pipe.recv()
        except Exception as cause:
            pipe.send((cause_of(cause), None))
