"""The Markdown table. A cell is a figure, followed by its ratio to the row's baseline."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from benchmarks.timing import Figures

NATIVE = "native"
BINDFS = "bindfs"
RELEASED = "released"
FUSE = "FUSE"
SECCOMP = "seccomp"
UNMOUNTED = "unmounted"
COLUMNS = (BINDFS, RELEASED, FUSE, SECCOMP, UNMOUNTED)


def _format_number(number: float, digit_count: int = 3) -> str:
    return f"{float(f'{number:.{digit_count}g}'):,g}"


def format_seconds(seconds: float) -> str:
    return f"{_format_number(seconds)} s" if abs(seconds) >= 1 else f"{_format_number(seconds * 1000)} ms"


def format_megabytes(byte_count: float) -> str:
    return f"{_format_number(byte_count / 1e6)} MB"


def _format_ratio(ratio: float) -> str:
    return f"{_format_number(ratio, 3 if ratio >= 1 else 2)}x"


def format_line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def format_header(columns: Sequence[str]) -> str:
    alignments = ["--:"] * len(columns)
    return f"{format_line('work', 'baseline', *columns, 'required')}\n{format_line('---', '---', *alignments, '---')}"


@dataclass(frozen=True)
class Bound:
    """The figure of `column` must be at most `limit` times that of `reference`, or `limit` itself without one."""

    column: str
    limit: float
    reference: str | None = None


@dataclass(frozen=True)
class Row:
    """`figures` has a key for each measured column, and the key `baseline`."""

    work: str
    figures: Figures
    baseline: str | None = None
    bounds: Sequence[Bound] = ()
    format_figure: Callable[[float], str] = format_seconds

    def format_markdown(self, columns: Sequence[str]) -> str:
        baseline = f"{self.baseline} {self.format_figure(self.figures[self.baseline])}" if self.baseline else ""
        required = "; ".join(self._format_bound(bound) for bound in self.bounds if bound.column in self.figures)
        return format_line(self.work, baseline, *map(self._format_cell, columns), required)

    def _format_cell(self, column: str) -> str:
        if column not in self.figures:
            return ""
        text = self.format_figure(self.figures[column])
        return (
            f"{text} ({_format_ratio(self.figures[column] / self.figures[self.baseline])})" if self.baseline else text
        )

    def _format_bound(self, bound: Bound) -> str:
        figure = self.figures[bound.column]
        if bound.reference is None:
            text = f"{bound.column} ≤ {self.format_figure(bound.limit)}:"
        else:
            text = f"{bound.column} ≤ {_format_ratio(bound.limit)}"
            if bound.reference == self.baseline:
                figure /= self.figures[bound.reference]
                text += ":"
            elif bound.reference in self.figures:
                figure /= self.figures[bound.reference]
                text += f" {bound.reference}: {_format_ratio(figure)},"
            else:
                return f"{text} {bound.reference}: not measured"
        return f"{text} {'met' if figure <= bound.limit else '**missed**'}"
