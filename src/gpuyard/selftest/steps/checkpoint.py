"""A probe of the driver's checkpoints, which gpuyard does not use."""

from gpuyard.model.units import GIB, MIB
from gpuyard.selftest.jobs import libcuda
from gpuyard.selftest.results import YES
from gpuyard.selftest.trial import Skipped, Trial


def checkpoint(trial: Trial) -> None:
    """A job suspends and restores its own child, which must then still have its data."""
    parent = trial.start(trial.share(compute=50, is_strict=True))
    if not parent.call("can_checkpoint"):
        raise Skipped("the driver has no cuCheckpointProcess calls, which came with version 570")

    def ask_child(name: str, **arguments: object) -> object:
        return parent.call("ask_child", name=name, arguments=arguments)

    def act(action: str) -> object:
        result = parent.call("checkpoint_child", action=action)
        trial.report(f"{action.lower()}, s", result["seconds"])
        return result["state"]

    def report_card(when: str) -> None:
        used_bytes = trial.testbed.first_card_now().reading.memory_used_bytes
        trial.report(f"{when}: card's used MiB", None if used_bytes is None else used_bytes / MIB)

    parent.call("start_child", env={})
    ask_child("open")
    ask_child("fill", most_bytes=min(2 * GIB, trial.testbed.share_bytes // 2))
    ask_child("write_data", amount=42)
    report_card("running")
    act("Lock")
    is_suspended = act("Checkpoint") == libcuda.CU_PROCESS_STATE_CHECKPOINTED
    trial.report("it is suspended", is_suspended, always=YES)
    report_card("suspended")
    act("Restore")
    trial.report("it runs again", act("Unlock") == libcuda.CU_PROCESS_STATE_RUNNING, always=YES)
    report_card("restored")
    trial.report("its data is intact", bool(ask_child("has_data", amount=42)), always=YES)
    trial.report("it computes afterwards", bool(ask_child("compute")), always=YES)
    parent.call("end_child")
