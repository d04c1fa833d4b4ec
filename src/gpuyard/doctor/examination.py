"""Runs every check, so that one that fails or hangs costs that check alone."""

import threading
from collections.abc import Callable
from time import monotonic

from gpuyard.doctor import cards, containers, drivers, helpers, kubelet, limiter, settings, state
from gpuyard.doctor.findings import Finding, Findings, Host
from gpuyard.hardware.detection import read_host
from gpuyard.hardware.vendors import vendors_of
from gpuyard.inputs.settings import Settings
from gpuyard.model.errors import GpuyardError

PATIENCE_SECONDS = 15.0
# By the checks that each makes, in the order in which it makes them.
_STEPS: dict[tuple[str, ...], Callable[[Host], Findings]] = {
    ("settings",): settings.check_settings,
    ("driver",): drivers.check_drivers,
    ("bus",): drivers.check_bus,
    ("health",): cards.check_health,
    ("nodes",): cards.check_nodes,
    ("limiter",): limiter.check_limiter,
    ("state",): state.check_folder,
    ("ledger",): state.check_ledger,
    ("helpers",): helpers.check_log,
    ("engine", "cdi"): containers.check_containers,
    ("kubelet",): kubelet.check_plugins,
}
CHECKS = tuple(name for names in _STEPS for name in names)


class _Run(threading.Thread):
    """A call that waits in the kernel cannot be interrupted, so its thread is abandoned."""

    def __init__(self, names: tuple[str, ...], host: Host) -> None:
        super().__init__(daemon=True)
        self._names, self._host = names, host
        self._found: list[Finding] = []
        self._failure: tuple[str, str] | None = (
            f"no answer came in {PATIENCE_SECONDS:g} s",
            "Look for a hung driver, engine or file system in the kernel log, and restart it.",
        )

    def run(self) -> None:
        try:
            for finding in _STEPS[self._names](self._host):
                self._found.append(finding)
            self._failure = None
        except GpuyardError as error:
            self._failure = error.cause, error.remedy or "Mend that, and run this again."
        except PermissionError as error:
            self._failure = f"{error.filename} is not open to you", "Run this with sudo."
        except OSError as error:
            cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
            self._failure = cause, "Mend that, and run this again."
        except Exception as error:  # noqa: BLE001 - a sick host is where the unforeseen happens
            self._failure = f"{type(error).__name__}: {error}", "Report this as a bug."

    def findings(self, deadline_seconds: float) -> list[Finding]:
        self.join(max(deadline_seconds - monotonic(), 0))
        failure, found = self._failure, list(self._found)
        if failure is None:
            return found
        left = [x for x in self._names if all(each.check != x for each in found)]
        return found + [Finding(name, "unchecked", *failure) for name in left or self._names[-1:]]


def examine(load: Callable[[], Settings], plugin_folder: str | None = None) -> list[Finding]:
    try:
        loaded = load()
        # Detection has timeouts of its own, and is quicker while there is no other thread.
        inventory = read_host(loaded, links=False, slow_readings=False)
    except GpuyardError as error:
        # With the defaults in their place, the other checks would be of another set-up.
        why = "the settings cannot be read", "Mend the settings first."
        return [
            Finding("settings", "problem", error.cause, error.remedy or "Correct or remove it."),
            *(Finding(name, "unchecked", *why) for name in CHECKS[1:]),
        ]
    vendors = vendors_of(loaded.vendors)
    host = Host(settings=loaded, inventory=inventory, vendors=vendors, plugin_folder=plugin_folder)
    runs = [_Run(names, host) for names in _STEPS]
    for run in runs:
        run.start()
    deadline_seconds = monotonic() + PATIENCE_SECONDS
    found = [finding for run in runs for finding in run.findings(deadline_seconds)]
    silent = [name for name in CHECKS if all(each.check != name for each in found)]
    found += [Finding(name, "skipped", "there is no card to check") for name in silent]
    return sorted(found, key=lambda each: CHECKS.index(each.check))
