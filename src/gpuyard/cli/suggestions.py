"""What people type out of habit from Docker, Slurm and kubectl, and what it is here."""

# By the word that is no command of ours.
COMMANDS = {
    word: meant
    for meant, words in {
        "ps": ("ls", "list", "status", "queue", "jobs", "squeue"),
        "ps --all": ("sacct", "history"),
        "ps --hours": ("sshare",),
        "ps --tasks NAME": ("tasks",),
        "run": ("srun",),
        "run -- bash": ("salloc",),
        "run --detach": ("submit", "start", "create"),
        "stop": ("kill", "cancel", "scancel"),
        "rerun": ("requeue", "retry", "restart", "resubmit"),
        "rm": ("delete", "remove"),
        "rm --ended": ("prune", "clean"),
        "get": ("describe", "show", "sstat", "scontrol"),
        "logs --follow": ("attach", "tail"),
        "devices": ("gpus", "info", "smi", "detect", "sinfo"),
        "--help": ("help",),
        "--version": ("version",),
    }.items()
    for word in words
}
_OPTIONS = {
    ("run", "-f"): "A workload file goes to: gpuyard apply -f FILE",
    ("run", "--file"): "A workload file goes to: gpuyard apply -f FILE",
    ("run", "--gres"): "Write: --gpus N",
    ("run", "--time"): "Write: --time-limit 2h",
    ("run", "--mem"): "For RAM, write: --memory 16Gi",
    ("run", "--cpus-per-task"): "Write: --cpus N",
    ("run", "--job-name"): "Write: --name NAME",
    ("run", "--dependency"): "Write: --after NAME, or --after-any NAME",
    ("run", "--pty"): "Leave it out: in the foreground, a job has your terminal.",
    ("ps", "--me"): "Write: --mine",
    ("ps", "-t"): "Write: --state queued",
    ("ps", "--start"): "Leave it out: each waiter's expected start is always shown.",
    ("stop", "--all"): "Give names, or a --label that they were run with.",
    ("web", "--port"): "Write: --listen 127.0.0.1:PORT",
    ("rm", "--all"): "--ended takes all that have ended.",
}


def remedy_for_option(command: str | None, option: str | None, *, has_format: bool) -> str:
    if has_format and option in ("--json", "-o", "--output"):
        return "Write: --format json"
    return _OPTIONS.get((command or "", option or ""), "")
