"""The figures of a comparison: as JSON, as Markdown and as a plot. None of it needs PyTorch or a GPU."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import geometric_mean

OURS, DEFAULT, FLEX = "sdpa-tune", "default", "FlexAttention"
FLASH_3, FLASHINFER = "FlashAttention-3", "FlashInfer"
FLASHINFER_BACK_ENDS = {f"{FLASHINFER} {back_end}": back_end for back_end in ("fa2", "fa3")}
# The contenders from outside PyTorch.
LIBRARIES = (FLASH_3, *FLASHINFER_BACK_ENDS)
WRONG = "its result differs from the others'"
# Stands for the contender in a failure of the whole line, such as no memory for its tensors.
EVERYONE = "everyone"


def cause_of(failure: Exception) -> str:
    """Short enough for a table."""
    return f"{type(failure).__name__}: {' '.join(str(failure).split())[:300]}"


@dataclass
class Line:
    group: str
    name: str
    flops: float
    # These three are by contender.
    device_us: dict[str, float] = field(default_factory=dict)
    eager_us: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    def fastest(self, contenders: Iterable[str]) -> str | None:
        timed = (who for who in contenders if who in self.device_us)
        return min(timed, key=lambda who: self.device_us[who], default=None)

    @property
    def fastest_of_pytorch(self) -> str | None:
        """Of the ways to call its `scaled_dot_product_attention`."""
        return self.fastest(who for who in self.device_us if who not in (OURS, FLEX, *LIBRARIES))

    def speedup_over(self, who: str | None) -> float | None:
        if who is None or OURS not in self.device_us:
            return None
        return self.device_us[who] / self.device_us[OURS]

    @property
    def speedup(self) -> float | None:
        return self.speedup_over(self.fastest_of_pytorch)

    @property
    def failure(self) -> str | None:
        """What kept sdpa-tune from being timed."""
        return self.failures.get(OURS) or self.failures.get(EVERYONE)

    def matches(self) -> Iterator[tuple[str, float, float]]:
        """Each opponent, its time and ours."""
        opponents = (self.fastest_of_pytorch, FLEX, FLASH_3, self.fastest(FLASHINFER_BACK_ENDS))
        for label, who, times in [
            *((who, who, self.device_us) for who in opponents),
            (f"{DEFAULT}, called eagerly", DEFAULT, self.eager_us),
        ]:
            if label and who in times and OURS in times:
                yield label, times[who], times[OURS]

    def __str__(self) -> str:
        parts = [f"{who} {us:.1f}" for who, us in self.device_us.items()]
        parts += [f"{who} eagerly {us:.1f}" for who, us in self.eager_us.items()]
        parts += [f"{who} wrong" for who, why in self.failures.items() if why == WRONG]
        if self.speedup is None:
            return f"{self.group}/{self.name}: not compared: {self.failures}"
        rate = self.flops / self.device_us[OURS] / 1e6
        return f"{self.group}/{self.name}: {self.speedup:.2f}x, {rate:.0f} TFLOP/s; us: {', '.join(parts)}"


@dataclass
class Results:
    # The GPU and the versions.
    setting: str
    command: str
    lines: list[Line] = field(default_factory=list)
    # A sentence for each library that would have raced.
    absences: list[str] = field(default_factory=list)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    @staticmethod
    def load(path: Path) -> "Results":
        saved = json.loads(path.read_text())
        return Results(**saved | {"lines": [Line(**line) for line in saved["lines"]]})

    def has_failed(self) -> bool:
        return any(line.failure for line in self.lines)

    def speedups(self, contenders: Sequence[str] = ()) -> dict[str, dict[str, float]]:
        """By group and line, over the fastest of these contenders, or else of PyTorch's."""
        groups: dict[str, dict[str, float]] = {}
        for line in self.lines:
            speedup = line.speedup_over(line.fastest(contenders)) if contenders else line.speedup
            if speedup is not None:
                groups.setdefault(line.group, {})[line.name] = speedup
        return groups

    def markdown(self) -> str:
        losses = [
            [f"`{line.group}/{line.name}`", who, f"{theirs:.1f}", f"{ours:.1f}", f"{theirs / ours:.3f}"]
            for line in self.lines
            for who, theirs, ours in line.matches()
            if ours > theirs
        ]
        # The worst comes last, where a terminal leaves it in view.
        losses.sort(key=lambda row: -float(row[-1]))
        gaps = [
            [f"`{line.group}/{line.name}`", line.failure or "no back end of PyTorch ran it"]
            for line in self.lines
            if line.speedup is None
        ]
        parts = [
            f"`{self.command}` on {self.setting}.",
            "A speedup is the time of PyTorch's fastest back end on that line over ours.",
            _means(self.speedups()),
            *self._beside_libraries(),
        ]
        if gaps:
            parts += ["Left out of the figures:", _table(["Line", "Why"], gaps)]
        if losses:
            header = ["Line", "Against", "Theirs (µs)", "Ours (µs)", "Speedup"]
            parts += ["Where sdpa-tune is slower:", _table(header, losses)]
        elif self.speedups():
            parts.append("sdpa-tune is slower on none of these lines.")
        return "\n\n".join(parts)

    def _beside_libraries(self) -> Iterator[str]:
        yield from self.absences
        for library, contenders in {FLASH_3: [FLASH_3], FLASHINFER: [*FLASHINFER_BACK_ENDS]}.items():
            if speedups := self.speedups(contenders):
                yield from (f"Over {library}, on the lines that it serves:", _means(speedups))
        failures = [
            [f"`{line.group}/{line.name}`", who, why]
            for line in self.lines
            for who, why in line.failures.items()
            if who in LIBRARIES
        ]
        if failures:
            yield from ("Where another library was not timed:", _table(["Line", "Library", "Why"], failures))

    def plot(self, path: Path) -> None:
        """An SVG with a row for each group and a dot for each line."""
        import matplotlib
        from matplotlib.figure import Figure

        groups = {group: list(lines.values()) for group, lines in self.speedups().items()}
        figure = Figure(figsize=(8, 1.4 + 0.4 * len(groups)), layout="constrained")
        axes = figure.subplots()
        for row, speedups in enumerate(groups.values()):
            # Staggered, so that equal figures stay apart.
            heights = [row + 0.1 * ((index + 2) % 5 - 2) for index in range(len(speedups))]
            colours = ["#1f77b4" if it >= 1 else "#d62728" for it in speedups]
            axes.scatter(speedups, heights, s=18, c=colours, alpha=0.8, linewidths=0)
            axes.vlines(geometric_mean(speedups), row - 0.35, row + 0.35, color="black")
        axes.axvline(1, color="grey", linestyle="dashed", linewidth=1)
        axes.set_xscale("log")
        low, high = axes.get_xlim()
        ticks = [it for it in (0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 5, 10, 20, 50) if low <= it <= high]
        axes.set_xticks(ticks, [f"{it:g}×" for it in ticks])
        axes.minorticks_off()
        labels = [f"{group}  {geometric_mean(speedups):.2f}×" for group, speedups in groups.items()]
        axes.set_yticks(range(len(groups)), labels)
        axes.invert_yaxis()
        axes.set_xlabel("Speedup over PyTorch's fastest back end: each workload, and the geometric mean")
        axes.set_title(self.setting, fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
        # The same figures give the same file, and its text stays text.
        with matplotlib.rc_context({"svg.hashsalt": OURS, "svg.fonttype": "none"}):
            figure.savefig(path, format="svg", metadata={"Date": None})


def _means(speedups: dict[str, dict[str, float]]) -> str:
    rows = []
    for group, lines in speedups.items():
        worst = min(lines, key=lines.__getitem__)
        mean, best = geometric_mean(lines.values()), max(lines.values())
        rows.append([group, str(len(lines)), f"{mean:.2f}", f"{best:.2f}", f"{lines[worst]:.2f} (`{worst}`)"])
    return _table(["Group", "Lines", "Geometric mean", "Best line", "Worst line"], rows)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join([table_head(header), *map(table_row, rows)])


def table_head(header: Sequence[str]) -> str:
    return f"{table_row(header)}\n{'|---' * len(header)}|"


def table_row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"
