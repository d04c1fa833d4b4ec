"""A card's DRM and hwmon files: name, memory, readings and health.

The list of APUs, and the names of 0x74A0 and 0x74A5, are checked against no source.
"""

import os

from msgspec.structs import replace

from gpuyard.hardware import pci
from gpuyard.hardware.amd.kfd import Node
from gpuyard.model.devices import Device, Reading
from gpuyard.system.sysfs import list_names, read_int, read_table, read_text

# By PCI device id, for cards whose `product_name` is empty.
_NAMES = {
    0x738C: "AMD Instinct MI100",
    0x7408: "AMD Instinct MI250X",
    0x740C: "AMD Instinct MI250X / MI250",
    0x740F: "AMD Instinct MI210",
    0x74A0: "AMD Instinct MI300A",
    0x74A1: "AMD Instinct MI300X",
    0x74A2: "AMD Instinct MI308X",
    0x74A5: "AMD Instinct MI325X",
    0x74B5: "AMD Instinct MI300X VF",
    0x75A3: "AMD Instinct MI355X",
}
_MI300A = 0x74A0
_APU_TARGETS = {
    *("gfx902", "gfx909", "gfx90c", "gfx1013", "gfx1033", "gfx1035", "gfx1036", "gfx1037"),
    *("gfx1103", "gfx1150", "gfx1151", "gfx1152", "gfx1153"),
}


def find_folder(root: str, node: Node) -> str:
    """Return the card's PCI folder. It need not exist: every value read from it is optional."""
    drm = f"{root}/sys/class/drm"
    by_address = pci.device_folder(root, node.pci_address)
    for folder in (f"{drm}/renderD{node.get('drm_render_minor')}/device", by_address):
        if os.path.isdir(folder):
            return folder
    for name in list_names(drm):
        if f"PCI_SLOT_NAME={node.pci_address}" in (read_text(f"{drm}/{name}/device/uevent") or ""):
            return f"{drm}/{name}/device"
    return by_address


def product_name(root: str, folder: str, node: Node) -> str:
    device_id = node.get("device_id")
    if name := read_text(f"{folder}/product_name") or _NAMES.get(device_id):
        return name
    revision = read_int(f"{folder}/revision", 16)
    if revision is not None:
        # libdrm's list, where it is installed, names the consumer cards.
        for line in (read_text(f"{root}/usr/share/libdrm/amdgpu.ids") or "").splitlines():
            if line.startswith(f"{device_id:04X},\t{revision:02X},"):
                return line.split(",", 2)[2].strip()
    return f"AMD GPU {device_id:04x}"


def with_state(card: Device, folder: str, node: Node) -> Device:
    """Add the card's memory, readings and health. `card.memory_bytes` comes in as KFD's figure."""
    vram_bytes = read_int(f"{folder}/mem_info_vram_total")
    system_bytes = read_int(f"{folder}/mem_info_gtt_total")
    # An APU's VRAM is a small carve-out, and compute then uses the pool in system memory.
    # A discrete card has such a pool too, but only to spill into.
    is_apu = (
        node.gfx_target in _APU_TARGETS
        or node.get("cpu_cores_count") > 0
        or (vram_bytes is not None and 0 < 2 * vram_bytes < (node.memory_bytes() or 0))
    )
    uses_pool = is_apu and (system_bytes or 0) > (vram_bytes or 0)
    hwmon = f"{folder}/hwmon/{next(iter(list_names(f'{folder}/hwmon')), '')}"
    busy_percent = read_int(f"{folder}/gpu_busy_percent")
    # Only memory errors: reading each block's counter is a slow query to the firmware.
    errors = read_table(f"{folder}/ras/umc_err_count").get("ue")
    boot_vga = read_int(f"{folder}/boot_vga")
    card = replace(
        card,
        memory_bytes=system_bytes
        if uses_pool
        else max(vram_bytes or 0, card.memory_bytes or 0) or None,
        unified_memory=is_apu or node.get("device_id") == _MI300A,
        drives_display=None if boot_vga is None else bool(boot_vga),
        power_limit_watts=_first_scaled(hwmon, ("power1_cap",), 1e6),
        reading=Reading(
            memory_used_bytes=read_int(f"{folder}/mem_info_{'gtt' if uses_pool else 'vram'}_used"),
            utilization_percent=busy_percent,
            # The MI300 series has no edge sensor, only the junction's.
            temperature_celsius=_first_scaled(hwmon, ("temp1_input", "temp2_input"), 1e3),
            power_watts=_first_scaled(hwmon, ("power1_average", "power1_input"), 1e6),
            uncorrected_ecc_errors=errors,
        ),
    )
    if errors:
        return replace(card, health="unhealthy", health_reason=f"{errors} uncorrected ECC errors")
    if errors is None and busy_percent is None:
        return replace(card, health_reason="the card's DRM files give no readings")
    return replace(card, health="healthy")


def _first_scaled(hwmon: str, names: tuple[str, ...], divisor: float) -> float | None:
    for name in names:
        if (value := read_int(f"{hwmon}/{name}")) is not None:
            return value / divisor
    return None
