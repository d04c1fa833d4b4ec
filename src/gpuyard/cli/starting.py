"""Starting a submission from the command line, or printing its plan."""

import os
import sys
from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from gpuyard.backends.interface import Place, Report, Submission
from gpuyard.cli.common import die_by_signal, print_json, say
from gpuyard.model.containers import Progress
from gpuyard.yard import submit

if TYPE_CHECKING:
    from gpuyard.cli.pull_progress import PullProgress

AfterStart = Callable[[Submission], int]
# A sweep prints one for each job, and a full host has a reason for each card.
_LONGEST_REASON = 160
# The fields of a plan that hold what the user wrote, and so may hold secrets.
_USERS_PLAN_FIELDS = ("command", "env", "script", "containers")


def print_plan(submission: Submission) -> int:
    from gpuyard.model.secrets import masked

    if submission.manifests:
        _Terminal().images(submission.images)
        return _print_manifests(list(submission.manifests))
    plan = submission.preview()
    hidden = {field: masked(getattr(plan, field)) for field in _USERS_PLAN_FIELDS}
    print_json(replace(plan, **hidden))
    return 0


def _print_manifests(manifests: list[dict[str, Any]]) -> int:
    """Mask them only on a terminal: kubectl would apply a masked value without complaint."""
    from gpuyard.model.secrets import MASK, masked

    hidden = [
        each | {"data": dict.fromkeys(each["data"], MASK)}
        if each["kind"] == "Secret"
        else each | {key: masked(each[key]) for key in ("spec", "data") if key in each}
        for each in manifests
    ]
    is_shown = sys.stdout.isatty()
    if is_shown:
        say("secrets are masked on a terminal, but not in a pipe or a file")
    print_json({"apiVersion": "v1", "kind": "List", "items": hidden if is_shown else manifests})
    return 0


class _Terminal(Report):
    """Says on stderr what there is to know of a start."""

    _progress: "PullProgress | None" = None

    def note(self, message: str) -> None:
        say(message)

    warning = note

    def pulling(self, progress: Progress) -> None:
        from gpuyard.cli.pull_progress import PullProgress

        self._progress = self._progress or PullProgress()
        self._progress(progress)

    def waiting(self, name: str, request: str, why: str, place: Place | None = None) -> None:
        if len(why) > _LONGEST_REASON and "; " in why:
            why = f"{why.partition('; ')[0]}; `gpuyard get {name}` has the rest"
        say(f"{name} waits for {request} ({why})")
        if place and place.position:
            from gpuyard.cli.times import expected_start

            start = expected_start(place.starts_at, is_firm=place.is_firm)
            say(
                f"it is number {place.position:,} in the queue"
                + f", and starts {start}" * bool(start)
            )

    def close(self) -> None:
        if self._progress:
            self._progress.clear()


def start(submission: Submission, after_start: AfterStart) -> int:
    with closing(_Terminal()) as report:
        wait_status = submit.start(submission, report)
    if wait_status is None:
        return after_start(submission)
    if os.WIFSIGNALED(wait_status):
        die_by_signal(os.WTERMSIG(wait_status))
    return os.WEXITSTATUS(wait_status)
