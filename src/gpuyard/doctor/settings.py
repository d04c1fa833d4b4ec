"""Settings that can be read, and yet will not do what was meant."""

import os
from difflib import get_close_matches

from msgspec.structs import replace

from gpuyard.doctor.findings import Finding, Findings, Host
from gpuyard.hardware.partitioning import may_partition
from gpuyard.inputs.settings import Settings
from gpuyard.ledger.partition_records import PartitionRecords
from gpuyard.model.errors import InvalidField, StateError, quote
from gpuyard.model.requests import Steps
from gpuyard.node.context import NodeContext
from gpuyard.placement.resolve import check_steps

_PREFIX = "GPUYARD_"


def check_settings(host: Host) -> Findings:
    found = [*_steps(host.settings), *_misspelt_variables(), *_partition_devices(host)]
    found += _rules(host.settings)
    yield from found or [Finding("settings", "ok", "all are valid")]


def _steps(settings: Settings) -> Findings:
    try:
        check_steps(Steps(filters=settings.filters, scores=settings.scores, bind=settings.bind))
    except InvalidField as error:
        yield Finding("settings", "problem", error.cause, error.remedy)


def _rules(settings: Settings) -> Findings:
    try:
        NodeContext(settings).rules()
    except StateError as error:
        yield Finding("settings", "problem", error.cause, error.remedy or "Correct or remove it.")


def _misspelt_variables() -> Findings:
    """Report near misses of settings. Workloads have other variables with the prefix."""
    known = [name.upper() for name in (*Settings.__struct_fields__, "config")]
    for name in sorted(x.removeprefix(_PREFIX) for x in os.environ if x.startswith(_PREFIX)):
        if name not in known and (near := get_close_matches(name.upper(), known, 1, 0.8)):
            message = f"{_PREFIX}{name} is no setting, and is ignored"
            yield Finding("settings", "warning", message, f"Did you mean {_PREFIX}{near[0]}?")


def _partition_devices(host: Host) -> Findings:
    settings = host.settings
    for word in settings.partition_devices:
        shown = PartitionRecords(replace(settings, partition_devices=(word,))).shown_on(
            lambda: host.inventory
        )
        if not any(card.layout and card.layout.is_handed_over for card in shown.devices):
            message = f"partition_devices: {quote(word)} names no card in MIG mode"
            remedy = "Correct it, or turn MIG on with `nvidia-smi -i INDEX -mig 1`."
            yield Finding("settings", "warning", message, remedy)
    if settings.partition_devices and not may_partition(settings, os.geteuid()):
        message = "partition_devices is set, but the driver does not let you make partitions"
        remedy = "Ask for read access to the mig/config capability's node in /dev/nvidia-caps."
        yield Finding("settings", "warning", message, remedy)
