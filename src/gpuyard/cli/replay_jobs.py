"""`replay --jobs`: what this host's queue makes of a trace, beside first come, first served."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from gpuyard.cli.common import Options, print_json, say
from gpuyard.cli.replay_progress import Progress
from gpuyard.cli.tables import UNKNOWN, print_notes, print_table
from gpuyard.hardware.detection import read_host
from gpuyard.inputs.job_traces import read_jobs
from gpuyard.inputs.rules import NO_RULES, parse_rules
from gpuyard.model.requests import Request
from gpuyard.model.units import format_rough_duration
from gpuyard.placement.refusal import Refusal
from gpuyard.queueing.quotas import place_alone
from gpuyard.queueing.replay import Figures, Outcome, measure, replay, replay_in_order

# The title, the field and its format.
_ROWS: tuple[tuple[str, str, Callable[[float], str]], ...] = (
    ("Mean wait", "mean_wait_s", format_rough_duration),
    ("Longest wait", "longest_wait_s", format_rough_duration),
    ("Mean slowdown", "mean_slowdown", "{:,.1f}".format),
    ("Worst user's slowdown", "worst_user_slowdown", "{:,.1f}".format),
    ("Utilization", "utilization_percent", "{:.1f}%".format),
    ("Preemptions", "preemptions", "{:,.0f}".format),
)


def replay_jobs(options: Options, path: str, rules_path: str | None, output_format: str) -> None:
    jobs = read_jobs(path)
    rules = parse_rules(rules_path) if rules_path else options.node_context().rules()
    inventory = read_host(options.settings(), slow_readings=False)
    if isinstance(placed := place_alone(inventory, NO_RULES, 0, [Request()]), Refusal):
        raise placed.error()
    progress = Progress(runs=2)
    try:
        outcomes = replay(jobs, inventory, rules, partial(progress.show, 0, len(jobs)))
        plain = replay_in_order(jobs, outcomes, inventory, partial(progress.show, 1, len(jobs)))
    finally:
        progress.clear()
    if refused := [outcome for outcome in outcomes if outcome.refused]:
        first = refused[0]
        say(f"{len(refused):,} of the jobs never ran. The first is {first.job}: {first.refused}")
    figures, baseline = measure(jobs, outcomes, inventory), measure(*plain, inventory)
    if output_format == "json":
        print_json({"summary": figures, "first_come_first_served": baseline, "jobs": outcomes})
    elif figures and baseline:
        print_table(("", "THIS QUEUE", "FIRST COME", "RATIO"), _rows(figures, baseline))
        notes = [_note(outcomes, len({job.user for job in jobs}), len(inventory.devices))]
        if figures.preemptions:
            notes.append("A preempted job is taken to need 60 s to save, and 60 s to load.")
        print_notes(notes)


def _rows(figures: Figures, baseline: Figures) -> Iterator[list[str]]:
    for title, field, shown in _ROWS:
        ours, theirs = getattr(figures, field), getattr(baseline, field)
        ratio = f"{ours / theirs:.2f}" if theirs else UNKNOWN
        yield [title, shown(ours), shown(theirs), ratio]


def _note(outcomes: Sequence[Outcome], users: int, cards: int) -> str:
    note = f"Jobs: {len(outcomes):,}. Users: {users:,}. Cards: {cards}."
    if timed_out := sum(outcome.timed_out for outcome in outcomes):
        note += f" Stopped at their time limits: {timed_out:,}."
    return note
