"""What the self-test found, and what counts as a pass."""

import math
from typing import Literal

from msgspec import Struct

REPORT_VERSION = 1
Value = float | bool | str | None
# A probe only finds something out, and never fails the self-test.
Outcome = Literal["ok", "failed", "skipped", "probe"]


class Wanted(Struct, frozen=True, omit_defaults=True):
    """One exact value, or a range. An unknown value is never wanted."""

    exactly: Value = None
    least: float | None = None
    most: float | None = None

    def admits(self, value: Value) -> bool:
        if self.exactly is not None:
            return value == self.exactly
        if not isinstance(value, int | float):
            return False
        least = -math.inf if self.least is None else self.least
        return least <= value <= (math.inf if self.most is None else self.most)

    def __str__(self) -> str:
        if self.exactly is not None:
            return show(self.exactly)
        if self.least is None:
            return f"<= {show(self.most)}"
        if self.most is None:
            return f">= {show(self.least)}"
        return f"{show(self.least)} to {show(self.most)}"


YES, NO = Wanted(True), Wanted(False)


def around(middle: float, margin: float) -> Wanted:
    return Wanted(least=middle - margin, most=middle + margin)


class Figure(Struct, frozen=True, kw_only=True):
    name: str
    value: Value
    # None for a figure that is only measured.
    wanted: Wanted | None = None
    # It is judged by the clock, so a starved processor can fail it too.
    is_timed: bool = False

    @property
    def is_missed(self) -> bool:
        return self.wanted is not None and not self.wanted.admits(self.value)


class Run(Struct, kw_only=True):
    """One run of a step, with or without the limiter. `error` says what cut it short."""

    figures: list[Figure] = []
    error: str = ""
    seconds: float = 0

    def figure(self, name: str) -> Figure | None:
        return next((each for each in self.figures if each.name == name), None)

    @property
    def has_failed(self) -> bool:
        return bool(self.error) or any(each.is_missed for each in self.figures)


class StepResult(Struct, kw_only=True):
    """It counts as failed until it is settled, so an archive that was cut short says so."""

    name: str
    outcome: Outcome = "failed"
    message: str = "it was not reached"
    unlimited: Run | None = None
    limited: Run | None = None

    @property
    def runs(self) -> dict[str, Run]:
        runs = {"with the limiter": self.limited, "without the limiter": self.unlimited}
        return {title: run for title, run in runs.items() if run}

    def settle(self, *, is_probe: bool) -> None:
        has_failed = any(run.has_failed for run in self.runs.values())
        self.outcome = "probe" if is_probe else "failed" if has_failed else "ok"
        problems = []
        for title, run in self.runs.items():
            missed = [
                f"{each.name} is {show(each.value)}, not {each.wanted}"
                for each in run.figures
                if each.is_missed
            ]
            if found := "; ".join(filter(None, [*missed, run.error])):
                problems.append(f"{title}: {found}")
        self.message = "; ".join(problems)


class Report(Struct, kw_only=True):
    version: int = REPORT_VERSION
    ok: bool = False
    # Why it did not start, or stopped early.
    error: str = ""
    cards: list[str] = []
    steps: list[StepResult] = []

    def settle(self) -> None:
        """A self-test in which nothing was judged has proved nothing, and is no pass."""
        outcomes = {step.outcome for step in self.steps}
        self.ok = not self.error and "failed" not in outcomes and bool(outcomes - {"skipped"})


def show(value: Value) -> str:
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, str):
        return value
    return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"


HEADERS = "STEP", "FIGURE", "NO LIMITER", "LIMITER", "WANTED", "RESULT"


def table_rows(report: Report) -> list[list[str]]:
    """A row for each step and one for each of its figures. WANTED is that with the limiter."""
    rows = []
    for step in report.steps:
        rows.append([step.name, "", "", "", "", step.outcome])
        for name in dict.fromkeys(x.name for run in step.runs.values() for x in run.figures):
            pair = [run.figure(name) if run else None for run in (step.unlimited, step.limited)]
            wanted = pair[1].wanted if pair[1] else None
            is_missed = any(each and each.is_missed for each in pair)
            values = (show(each.value if each else None) for each in pair)
            rows.append(["", name, *values, str(wanted or ""), "missed" if is_missed else ""])
    return rows


def summary_lines(report: Report) -> list[str]:
    """The messages, with the steps that share one on a line, and then the counts."""
    by_message: dict[str, list[str]] = {}
    for step in report.steps:
        by_message.setdefault(step.message, []).append(step.name)
    lines = [f"{', '.join(names)}: {text}" for text, names in by_message.items() if text]
    outcomes = [step.outcome for step in report.steps]
    counts = ", ".join(f"{outcomes.count(each)} {each}" for each in sorted(set(outcomes)))
    verdict = f"{'Passed' if report.ok else 'Failed'} on {' and '.join(report.cards) or 'no card'}"
    return [*lines, *filter(None, [report.error]), f"{verdict}: {counts or 'no step ran'}."]
