"""What people type out of habit from Docker, Slurm and kubectl, and what it is here."""

# By the word that is no command of ours.
COMMANDS = {
    word: meant
    for meant, words in {
        "ps": ("ls", "list", "status", "queue", "jobs"),
        "run --detach": ("submit", "start", "create"),
        "stop": ("kill", "cancel"),
        "rm": ("delete", "remove"),
        "rm --ended": ("prune", "clean"),
        "get": ("describe", "show"),
        "logs --follow": ("attach", "tail"),
        "devices": ("gpus", "info", "smi", "detect"),
        "--help": ("help",),
        "--version": ("version",),
    }.items()
    for word in words
}
_OPTIONS = {
    ("run", "-f"): "A workload file goes to: gpuyard apply -f FILE",
    ("run", "--file"): "A workload file goes to: gpuyard apply -f FILE",
    ("stop", "--all"): "Give names, or a --label that they were run with.",
    ("rm", "--all"): "--ended takes all that have ended.",
}


def remedy_for_option(command: str | None, option: str | None, *, has_format: bool) -> str:
    if has_format and option in ("--json", "-o", "--output"):
        return "Write: --format json"
    return _OPTIONS.get((command or "", option or ""), "")
