"""A suite that running programs add problems to. It is only ever appended to, under a lock."""

import fcntl
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from sdpa_tune._errors import Error

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Problem = dict[str, Any]
SIZES = ("batch", "len_q", "len_k")
# Problems that differ only in their sizes keep them exactly, up to this many.
MAX_EXACT_SIZES = 8
MAX_DECODE_QUERIES = 8
MAX_BYTES = 16 << 20
HEADER = "# The shapes that a program used. Tune them with `sdpa-tune --suite THIS_FILE`.\nformat = 1\n"


class SuiteFile:
    def __init__(self, path: Path) -> None:
        """Creates the file, or checks that it is a suite."""
        self._path = path
        with self._locked() as (file, text):
            self._problems = self._parse(text + "\n[[problem]]\n")[:-1]
            if not text:
                _append(file, HEADER)

    def has(self, problem: Problem) -> bool:
        return self._entry(problem) in self._problems

    def add(self, problem: Problem) -> None:
        if self.has(problem):
            return
        with self._locked() as (file, text):
            self._problems = self._parse(text)
            if (entry := self._entry(problem)) not in self._problems:
                lines = [f"{key} = {json.dumps(value)}\n" for key, value in entry.items()]
                _append(file, "\n[[problem]]\n" + "".join(lines))
                self._problems.append(entry)

    def _entry(self, problem: Problem) -> Problem:
        """Sizes that keep changing are rounded up to a power of two, so that the suite stays short."""
        if problem["len_q"] <= MAX_DECODE_QUERIES < problem["len_k"] and not problem.get("backward"):
            problem = problem | {"len_k": power_of_two(problem["len_k"])}
        unsized = dict.fromkeys(SIZES)
        alike = [other for other in self._problems if other | unsized == problem | unsized]
        if problem in alike or len(alike) < MAX_EXACT_SIZES:
            return problem
        return problem | {size: power_of_two(problem[size]) for size in SIZES}

    @contextmanager
    def _locked(self) -> Iterator[tuple[BinaryIO, str]]:
        try:
            with open(self._path, "a+b", buffering=0) as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                if os.fstat(file.fileno()).st_size > MAX_BYTES or not self._path.is_file():
                    raise self._refusal("it is not a plain file of up to 16 MiB")
                file.seek(0)
                yield file, file.read().decode("utf-8-sig")
        except (OSError, UnicodeDecodeError) as cause:
            raise self._refusal(str(cause)) from cause

    def _parse(self, text: str) -> list[Problem]:
        try:
            suite = tomllib.loads(text)
        except tomllib.TOMLDecodeError as cause:
            raise self._refusal(f"it is not a suite of [[problem]] tables: {cause}") from cause
        if suite.keys() - {"format", "include", "problem"} or suite.get("format", 1) != 1:
            raise self._refusal("it is not a suite of format 1")
        problems: list[Problem] = suite.get("problem", [])
        return problems

    def _refusal(self, reason: str) -> Error:
        return Error(f"cannot record to {self._path}: {reason}; name another file")


def power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _append(file: BinaryIO, text: str) -> None:
    """All of it, or none."""
    size, rest = file.tell(), text.encode()
    try:
        while rest:
            rest = rest[file.write(rest) :]
    except OSError:
        file.truncate(size)
        raise
