"""The kubelet's checkpoint of device plugins. It is an internal file, and is read here alone."""

import msgspec
from msgspec import Struct, field


class Entry(Struct, rename="pascal"):
    pod_uid: str = field(name="PodUID")
    container_name: str
    resource_name: str
    ids_by_numa_node: dict[str, list[str]] = field(name="DeviceIDs")
    alloc_resp: bytes | None = None


class Data(Struct, rename="pascal"):
    pod_device_entries: list[Entry] | None
    # The healthy ids, by resource.
    registered_devices: dict[str, list[str] | None] | None = None


class _Checkpoint(Struct, rename="pascal"):
    data: Data


def read(plugin_folder: str) -> Data | None:
    """Read the checkpoint. None if it is missing, or has a form that we do not know."""
    try:
        with open(f"{plugin_folder}/kubelet_internal_checkpoint", "rb") as file:
            return msgspec.json.decode(file.read(), type=_Checkpoint).data
    except (OSError, msgspec.DecodeError, UnicodeError):
        return None
