"""The judge of the fault run must be able to fail."""

import re
from collections import Counter

import pytest

from tests.soak.journal import Journal

CARD_BYTES = 80


def asked(name, kind="local-detached", memory=50, percent=0, answer=0):
    return f"asked {name} {kind} 1 {memory} {percent} 0\nanswer {name} {answer}\n"


def read(text):
    """Return the journal, in which every job has the pid 7."""
    return Journal(re.sub(r"(?m)^start .*", r"\g<0> 7", text))


def verdict(text, **statuses):
    journal, excuses = read(text), Counter()
    wrong = [*journal.overbookings(CARD_BYTES), *journal.wrong_starts()]
    return [*wrong, *journal.losses(statuses, excuses)], excuses.total()


def status(state="succeeded", exit_code=0, message="", reason="", pid=7):
    return {
        "state": state,
        "exit_code": exit_code,
        "message": message,
        "reason": reason,
        "pid": pid,
    }


@pytest.mark.parametrize(
    ("memory", "percent", "events", "wrong"),
    [
        (50, 0, "start a X 50\nend a\nstart b X 50\nend b", []),
        (50, 0, "start a X 50\nstart b Y 50\nend a\nend b", []),
        (40, 50, "start a X 40\nstart b X 40\nend a\nend b", []),
        (50, 0, "start a X 50\nstart b X 50\nend a\nend b", ["b overbooked X"]),
        (10, 60, "start a X 10\nstart b X 10\nend b\nend a", ["b overbooked X"]),
        (50, 0, "start a X 50\nend a\nstart b X 40\nend b", ["b was granted {'X': 40}"]),
        (10, 0, "start a X 10\nend a\nstart b X 10\nstart b X 10\nend b", ["b ran 2 times"]),
    ],
)
def test_overbooking_and_wrong_starts(memory, percent, events, wrong):
    text = "".join(asked(name, memory=memory, percent=percent) for name in "ab") + events
    assert verdict(text, a=status(), b=status()) == (wrong, 0)


def test_a_killed_job_holds_its_card_until_its_last_sign_of_life():
    text = (
        "".join(asked(name, "local-foreground", answer=-9) for name in "ab")
        + "start a X 50\nstart b X 50\n"
    )
    assert verdict(text) == ([], 0)
    assert verdict(text + "alive a") == (["b overbooked X"], 0)


def test_a_start_on_a_lost_card_or_after_a_refusal():
    text = f"lost X\n{asked('a', answer=125)}start a X 50\nend a\nrestoring X"
    assert verdict(text, a=status())[0] == [
        "a started on X while that was lost",
        "a ran, though its client exited with 125",
    ]


UNKNOWN = status("failed", None, "its exit status is unknown")
CUT_SHORT = status("failed", 143, reason="shutdown")
SHUTDOWN = "shutdown host 7\nbooted host"
STARTED, FINISHED = "start a X 50", "start a X 50\nend a"


@pytest.mark.parametrize(
    ("place", "events", "told", "complaint"),
    [
        ("local", FINISHED, None, "has no record"),
        ("local", "", status(), "did not finish"),
        ("local", "", status("queued", None), "started 0 times"),
        ("local", "", status("failed", 125, "the disk is full"), "started 0 times"),
        ("local", STARTED, UNKNOWN, "started 1 times"),
        ("local", FINISHED, UNKNOWN, "started 1 times"),
        ("local", STARTED, CUT_SHORT, "started 1 times"),
        ("local", f"{STARTED}\nshutdown host 8\nbooted host", CUT_SHORT, "started 1 times"),
        ("local", f"{STARTED}\n{SHUTDOWN}", UNKNOWN, "started 1 times"),
        ("local", f"{STARTED}\n{SHUTDOWN}", status(), "did not finish"),
        ("local", f"shutdown host 8\n{FINISHED}\nbooted host", status(), "during a shutdown"),
        ("local", STARTED, status("failed", 137), "started 1 times"),
        ("local", FINISHED, status("failed", 3), "started 1 times"),
        ("container", "", status("failed", 125, "the engine is not running"), "started 0 times"),
        ("container", STARTED, status("failed", 137), "started 1 times"),
        ("container", f"lost engine\nrestoring engine\n{STARTED}", status("failed", 137), "1 t"),
    ],
)
def test_a_lost_job(place, events, told, complaint):
    wrong, excused = verdict(asked("a", f"{place}-detached") + events, a=told)
    assert (complaint in wrong[0], excused) == (True, 0)


@pytest.mark.parametrize(
    ("place", "events", "told"),
    [
        ("local", f"{STARTED}\n{SHUTDOWN}", CUT_SHORT),
        ("local", SHUTDOWN, CUT_SHORT),
        ("local", "shutdown host 7\nstart a X 50\nbooted host", CUT_SHORT),
        ("container", f"{STARTED}\nlost engine\nrestoring engine", status("failed", 137)),
        ("container", "", status("failed", 125, "its start was cut short, and it may have begun")),
    ],
)
def test_what_the_manual_allows_is_excused_and_counted(place, events, told):
    assert verdict(asked("a", f"{place}-detached") + events, a=told) == ([], 1)


def test_a_killed_submitters_job_must_go_on():
    assert "started 1 times" in verdict(asked("a", answer=-9) + STARTED, a=UNKNOWN)[0][0]


def test_a_foreground_client_must_give_its_jobs_exit_status():
    wrong, _ = verdict(asked("a", "local-foreground", answer=125) + FINISHED, a=status())
    assert wrong == ["a exited with 0, and its client with 125"]


DROPPED = "[gpuyard: 6 B of output were dropped here]\nend\n"
ON_A_FULL_DISK = f"lost disk\n{FINISHED}\nrestoring disk"


@pytest.mark.parametrize(
    ("events", "output", "is_lost"),
    [
        (FINISHED, "start\nend\n", False),
        (FINISHED, "start\n", True),
        (FINISHED, "end\n", True),
        (FINISHED, "start\nend\nend\n", True),
        (STARTED, "start\nalive\n", False),
        (STARTED, "", True),
        (FINISHED, DROPPED, True),
        (ON_A_FULL_DISK, DROPPED, False),
        (ON_A_FULL_DISK, "end\n", True),
    ],
)
def test_output_must_be_what_was_printed(events, output, is_lost):
    assert any(read(asked("a") + events).lost_output(lambda job: output, Counter())) == is_lost
