"""An engine's refusal to start something, in a user's words."""

import re

from gpuyard.model.errors import CannotStart, EngineError

# What engines and runtimes put before the words that matter.
_WRAPPING = re.compile(
    r"^.*(?:container init: |container process: |endpoint \S+ \(\w+\): |runtime create failed: )"
    r"|: unknown$|: OCI runtime attempted.*$|: OCI permission denied$"
)


def is_about_a_port(message: str) -> bool:
    return "port is already allocated" in message or "address already in use" in message


def explain(error: EngineError, what: str) -> EngineError | CannotStart:
    return error if error.status is None else start_failure(error.cause, what)


def start_failure(message: str, what: str) -> CannotStart:
    """Return the error for an engine's message, with the exit status that a shell would give."""
    why = _WRAPPING.sub("", message)
    cause = f"{what} cannot start: {why}"
    if is_about_a_port(why):
        return CannotStart(cause, "Publish another port, or stop what has this one.")
    if "exec: " in why and "permission denied" in why.lower():
        return CannotStart(cause, "Make it executable, or name its interpreter first.", 126)
    if "exec: " in why:
        return CannotStart(cause, "Check that the image has that program.", 127)
    return CannotStart(cause, "Change or leave out what the engine names.")
