"""The week's history, at a size that does not grow with the number of jobs."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from gpuyard.ledger.history import Ended
from gpuyard.ledger.periods import Period, part_within
from gpuyard.web.dashboard import Bar, Week, clipped

MOST_BARS = 700
_STEPS, _MOST_USERS = 42, 40
_LONGEST_NAME = 48
# A bar is brief if it is shorter than this part of its age. The page is centred on now, so
# older bars are drawn at a smaller scale. Each part is tried until few enough bars are left.
_BRIEF_PARTS = 1 / 400, 1 / 100, 1 / 25, 1 / 6, 1
_LEAST_AGE_SECONDS = 1200


def bars(period: Period, rows: Mapping[str, int]) -> list[Bar]:
    """Return what has ended, oldest first. `rows` has each card's position by its id."""
    found = sorted(_each_bar(period.ended, rows), key=lambda bar: bar.began_at)
    for part in _BRIEF_PARTS:
        if len(found) > MOST_BARS:
            found = _joined(found, period.until, part)
    found = found[-MOST_BARS:]
    for bar in found:
        bar.name = clipped(bar.name, _LONGEST_NAME)
    return found


def _each_bar(ended: Sequence[Ended], rows: Mapping[str, int]) -> Iterator[Bar]:
    for row in (each for each in ended if each.count):
        times = round(row.began_at), round(row.ended_at)
        for card_id in row.cards:
            if card_id in rows:
                # The page has the owner beside it, which is often a pod's namespace.
                name = row.name.removeprefix(f"{row.owner}/")
                bar = Bar(rows[card_id], clipped(row.user), name, *times, row.count)
                if row.count == 1:
                    bar.wait_seconds = round(row.wait_seconds)
                    bar.peak_memory_bytes = row.peak_memory_bytes
                    if row.busy.total <= row.busy.gpu_seconds > 0:
                        bar.utilization_percent = round(row.busy.total / row.busy.gpu_seconds * 100)
                yield bar


def _joined(found: Sequence[Bar], now: float, part: float) -> list[Bar]:
    """Join each user's brief bars that follow one another on a card."""
    joined: list[Bar] = []
    open_bars: dict[tuple[int, str], Bar] = {}
    for bar in found:
        brief_seconds = max(now - bar.began_at, _LEAST_AGE_SECONDS) * part
        key = bar.card, bar.owner
        if bar.count == 1 and bar.ended_at - bar.began_at > brief_seconds:
            joined.append(bar)
        elif (last := open_bars.get(key)) and bar.began_at - last.ended_at <= brief_seconds:
            family = last.name.partition("[")[0]
            last.name = family if family == bar.name.partition("[")[0] else ""
            last.ended_at, last.count = max(last.ended_at, bar.ended_at), last.count + bar.count
            last.wait_seconds = last.peak_memory_bytes = last.utilization_percent = None
        else:
            joined.append(bar)
            open_bars[key] = bar
    return joined


def week(period: Period) -> Week:
    since, step_seconds = period.since, (period.until - period.since) / _STEPS
    held: dict[str, list[float]] = {}
    for row in period.rows():
        steps = held.get(user := row.user) or held.setdefault(user, [0] * _STEPS)
        first = max(int((row.began_at - since) // step_seconds), 0)
        last = min(int((row.ended_at - since) // step_seconds), _STEPS - 1)
        for at in range(first, last + 1):
            began_at = since + at * step_seconds
            steps[at] += row.gpu_seconds * part_within(row, began_at, began_at + step_seconds)
    users = period.by_user()[:_MOST_USERS]
    return Week(
        since=round(since),
        total=period.total(),
        users=[replace(each, user=clipped(each.user)) for each in users],
        held_gpus={
            clipped(each.user): [round(max(x, 0) / step_seconds, 3) for x in held[each.user]]
            for each in users
        },
    )
