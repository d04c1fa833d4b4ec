"""The verbs that callers add to a command line of their own."""

from gpuyard.compat.gpustack.cmds.images import (
    CopyImagesSubCommand,
    ListImagesSubCommand,
    LoadImagesSubCommand,
    PlatformedImage,
    SaveImagesSubCommand,
    append_images,
    list_images,
)
from gpuyard.compat.gpustack.cmds.verbs import (
    CreateWorkloadSubCommand,
    DeleteWorkloadsSubCommand,
    DeleteWorkloadSubCommand,
    DetectDevicesSubCommand,
    ExecSelfSubCommand,
    ExecWorkloadSubCommand,
    GetDevicesTopologySubCommand,
    GetWorkloadSubCommand,
    InspectSelfSubCommand,
    InspectWorkloadSubCommand,
    ListWorkloadsSubCommand,
    LogsSelfSubCommand,
    LogsWorkloadSubCommand,
)

__all__ = [
    "CopyImagesSubCommand",
    "CreateWorkloadSubCommand",
    "DeleteWorkloadSubCommand",
    "DeleteWorkloadsSubCommand",
    "DetectDevicesSubCommand",
    "ExecSelfSubCommand",
    "ExecWorkloadSubCommand",
    "GetDevicesTopologySubCommand",
    "GetWorkloadSubCommand",
    "InspectSelfSubCommand",
    "InspectWorkloadSubCommand",
    "ListImagesSubCommand",
    "ListWorkloadsSubCommand",
    "LoadImagesSubCommand",
    "LogsSelfSubCommand",
    "LogsWorkloadSubCommand",
    "PlatformedImage",
    "SaveImagesSubCommand",
    "append_images",
    "list_images",
]
