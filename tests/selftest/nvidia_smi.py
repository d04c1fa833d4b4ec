"""A stand-in nvidia-smi, which answers from whichever NVML the loader finds."""

import sys

import pynvml as nvml

FIELDS = {
    "index": None,
    "uuid": nvml.nvmlDeviceGetUUID,
    "name": nvml.nvmlDeviceGetName,
    "driver_version": lambda card: nvml.nvmlSystemGetDriverVersion(),
    "compute_cap": lambda card: "{}.{}".format(*nvml.nvmlDeviceGetCudaComputeCapability(card)),
    "pci.bus_id": lambda card: nvml.nvmlDeviceGetPciInfo(card).busId,
    "memory.total": lambda card: nvml.nvmlDeviceGetMemoryInfo(card).total >> 20,
    "temperature.gpu": lambda card: nvml.nvmlDeviceGetTemperature(card, 0),
}

nvml.nvmlInit()
options = dict(word.partition("=")[::2] for word in sys.argv[1:])
for index in range(nvml.nvmlDeviceGetCount()):
    card = nvml.nvmlDeviceGetHandleByIndex(index)
    facts = {name: read(card) if read else index for name, read in FIELDS.items()}
    if "--query-gpu" not in options:
        print("GPU {index}: {name} (UUID: {uuid})".format_map(facts))
    elif options.get("--id", facts["uuid"]) == facts["uuid"]:
        print(
            ", ".join(str(facts.get(name, "[N/A]")) for name in options["--query-gpu"].split(","))
        )
