"""The other names under which a vendor's own device plugin offers its devices.

Examples are `nvidia.com/gpu.shared`, `nvidia.com/mig-1g.10gb` and `amd.com/cpx_nps4`.
"""

import re

from gpuyard.hardware.vendors import Vendor, Vendors
from gpuyard.model.devices import Device


def profile_in(resource: str, vendor: Vendor) -> str | None:
    """Return the partition profile that a resource names, if it names one."""
    profiles = vendor.resources.profiles
    if not (profiles and resource.startswith(profiles.resource_prefix)):
        return None
    # A resource's name cannot hold the plus of 1g.10gb+me.
    profile = resource.removeprefix(profiles.resource_prefix).replace("gb.", "gb+")
    return profile if re.fullmatch(profiles.pattern, profile) else None


def is_alias(resource: str, vendor: Vendor) -> bool:
    names = vendor.resources
    is_known = resource == names.replica or profile_in(resource, vendor) is not None
    return is_known and resource != names.count


def vendor_of(resource: str, rows: Vendors) -> Vendor | None:
    """Return the vendor for whose devices the kubelet calls the agent under that name."""
    owners = (x for x in rows.values() if resource == x.resources.count or is_alias(resource, x))
    return next(owners, None)


def profile_resource(device: Device, vendor: Vendor) -> str | None:
    """Return the resource that names this device by its profile, if there is one."""
    if not (profiles := vendor.resources.profiles) or device.partition_mode:
        return None
    before, after = map(re.escape, profiles.in_name.split("{}"))
    if match := re.search(f"{before}({profiles.pattern}){after}$", device.name):
        return profiles.resource_prefix + match[1].replace("+", ".")
    can_be_cut = re.fullmatch(profiles.uncut_architectures, device.architecture or "")
    if profiles.uncut and can_be_cut and not device.profile:
        return profiles.resource_prefix + profiles.uncut
    return None
