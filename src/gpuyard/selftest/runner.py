"""Runs the steps, so that one that fails or hangs costs that step alone."""

import time
import traceback
from collections.abc import Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.hardware.detection import read_host
from gpuyard.inputs.settings import Settings
from gpuyard.model.errors import GpuyardError, InvalidInput
from gpuyard.model.requests import Gpus
from gpuyard.selftest import facts
from gpuyard.selftest.archive import Archive
from gpuyard.selftest.results import HEADERS, Report, Run, StepResult, summary_lines, table_rows
from gpuyard.selftest.steps import Step
from gpuyard.selftest.testbed import (
    GPUYARD,
    Testbed,
    kept_awake,
    reserve,
    scratch_folder,
    usable_cards,
    within_allocation,
)
from gpuyard.selftest.trial import Skipped, Terms, Trial
from gpuyard.selftest.workers import StepFailure
from gpuyard.yard.api import Yard

# A step leaves this much for each that follows, or half of what is left, so that a few that hang
# do not use up the time of all the others.
_KEPT_SECONDS = 20
_SHORTEST_RUN_SECONDS = 2


class JobSpec(Struct, frozen=True, kw_only=True):
    steps: Sequence[Step]
    terms: Terms
    gpus: Gpus
    config: str | None
    archive_path: str
    wait_seconds: float
    limit_seconds: float


class SelfTest:
    """`tell` takes a line of progress."""

    def __init__(self, settings: Settings, order: JobSpec, tell: Callable[[str], None]) -> None:
        self._settings, self._order, self._tell = settings, order, tell
        self._frameworks = facts.of_frameworks(order.terms.python)
        self._inventory = read_host(settings)
        self._archive = Archive(order.archive_path, self._inventory)
        self.report = Report()

    def run(self) -> None:
        """Fill in `report`. The archive is whole at every moment, also after an interrupt."""
        host = facts.of_host(self._settings) | {"frameworks": self._frameworks}
        self._archive.add_json(
            "host.json", host | {"window_seconds": self._order.terms.window_seconds}
        )
        self._save()
        try:
            self._archive.add_text("nvidia-smi-before.txt", facts.card_state())
            self._book_and_run()
        except GpuyardError as error:
            self.report.error = f"{error.cause.removesuffix('.')}. {error.remedy}".strip()
            if isinstance(error, InvalidInput):
                raise
            self._archive.add_text("doctor.txt", facts.output_of([*GPUYARD, "doctor"]))
        except KeyboardInterrupt:
            self.report.error = "The self-test was interrupted."
            raise
        finally:
            self.report.settle()
            self._save()

    def _book_and_run(self) -> None:
        order, ids = self._order, [card.id for card in usable_cards(self._inventory)]
        devices = order.gpus.devices or within_allocation(ids, self._inventory, self._settings)
        gpus = replace(order.gpus, devices=devices)
        with (
            Yard(config=order.config) as yard,
            reserve(yard, gpus, order.wait_seconds, self._tell) as lease,
            kept_awake(self._inventory, lease, self._settings),
            scratch_folder(self._settings) as folder,
        ):
            if any(grant.device_id not in ids for grant in lease.grants):
                raise GpuyardError("that device cannot be shared", "Name a whole NVIDIA card.")
            testbed = Testbed(self._settings, order.config, lease, folder)
            self.report.cards = [f"{x.name} (driver {x.driver_version})" for x in testbed.cards]
            self.report.steps = [StepResult(name=step.name) for step in order.steps]
            self._tell(f"testing {' and '.join(self.report.cards)}")
            end_at = time.monotonic() + order.limit_seconds
            for at, (step, result) in enumerate(zip(order.steps, self.report.steps, strict=True)):
                began_at, following = time.monotonic(), len(order.steps) - 1 - at
                kept_seconds = min(_KEPT_SECONDS * following, (end_at - began_at) / 2)
                self._run_step(testbed, step, result, end_at - kept_seconds)
                self._tell(f"{step.name}: {result.outcome} ({time.monotonic() - began_at:.0f} s)")
            self._archive.add_text("nvidia-smi-after.txt", facts.card_state())
            self._archive.add_text("xids.txt", facts.driver_errors())

    def _run_step(self, testbed: Testbed, step: Step, result: StepResult, end_at: float) -> None:
        """The run without the limiter comes first, so that it is on record if the other hangs."""
        result.message = "it was cut short"
        try:
            if obstacle := step.framework and self._frameworks["obstacles"][step.framework]:
                raise Skipped(obstacle)
            result.unlimited = self._run_once(testbed, step, end_at, None)
            result.limited = self._run_once(testbed, step, end_at, result.unlimited)
        except Skipped as reason:
            result.outcome, result.message = "skipped", str(reason)
        else:
            result.settle(is_probe=step.is_probe(len(testbed.cards)))

    def _run_once(self, testbed: Testbed, step: Step, end_at: float, control: Run | None) -> Run:
        terms = self._order.terms
        seconds = min(step.limit_seconds(terms.window_seconds), end_at - time.monotonic())
        if seconds < _SHORTEST_RUN_SECONDS:
            return Run(error="the self-test's time limit left no time for it")
        self._save()
        trial = Trial(testbed, terms, seconds, control)
        try:
            trial.wait_for_idle_card()
            step.run(trial)
            trial.finish()
        except Skipped:
            raise
        except StepFailure as failure:
            trial.run.error = str(failure)
        except Exception as error:  # noqa: BLE001 - a first real card is where the unforeseen happens
            trial.run.error = f"{type(error).__name__}: {error}"
            trial.log("exception", traceback=traceback.format_exc())
        finally:
            trial.close()
            stem = f"steps/{step.name}/{'limited' if trial.is_limited else 'unlimited'}"
            self._archive.add_json_lines(f"{stem}.jsonl", trial.events)
            for worker in trial.workers:
                if stderr := worker.stderr():
                    self._archive.add_text(f"{stem}.{worker.name}.stderr", stderr)
        return trial.run

    def _save(self) -> None:
        self._archive.add_json("report.json", self.report)
        rows = map("\t".join, [HEADERS, *table_rows(self.report)])
        self._archive.add_text(
            "report.txt", "\n".join([*rows, "", *summary_lines(self.report), ""])
        )
        self._archive.save()
