"""What systemd can tell of a boot or a shutdown, to any user."""

import os
from contextlib import suppress

# The unit that resumes the members' jobs at boot has this folder under /run while it runs.
RESUMING_FOLDER = "gpuyard-resuming"
_ANSWER_SECONDS = 2


def is_resuming() -> bool:
    """Whether some members' jobs may not be back in the queue yet, and would lose their places."""
    return os.path.isdir(f"/run/{RESUMING_FOLDER}")


def is_stopping() -> bool:
    """Whether a shutdown has begun. systemd signals some units long after it has stopped others.

    The answer comes over D-Bus, which outlasts the sessions and each user's own services.
    """
    if not os.path.isdir("/run/systemd/system"):
        return False
    import subprocess

    command = "systemctl", "is-system-running"
    with suppress(OSError, subprocess.TimeoutExpired):
        answer = subprocess.run(
            command,
            env={"PATH": os.defpath},
            capture_output=True,
            timeout=_ANSWER_SECONDS,
            check=False,
        )
        return answer.stdout.strip() == b"stopping"
    return False
