"""The signals that pass between `gpuyard run`, `gpuyard stop` and a keeper.

They are real-time signals, which queue and so are never merged with those of a terminal.
"""

import signal

from gpuyard.system.procfs import STOP_SIGNAL, TERMINAL_STOPS

STOP = STOP_SIGNAL
CLIENT_GONE = signal.SIGRTMIN + 1
# Between the standard signals and the real-time ones that a program may use.
OF_LIBC = range(32, signal.SIGRTMIN)
FORWARDED = (
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGABRT,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
    signal.SIGTERM,
    signal.SIGCONT,
    *TERMINAL_STOPS,
    signal.SIGWINCH,
)
# To a keeper, the client got that signal. To a client, the workload was stopped by it.
RELAY_OF: dict[int, int] = {number: signal.SIGRTMIN + 2 + at for at, number in enumerate(FORWARDED)}
RELAYED = {relay: number for number, relay in RELAY_OF.items()}
HANDLED = frozenset({STOP, CLIENT_GONE, signal.SIGCHLD, *FORWARDED, *RELAYED})
