"""One row per vendor, each in a file of its own."""

from collections.abc import Mapping

from gpuyard.hardware.vendors import (
    amd,
    ascend,
    cambricon,
    hygon,
    iluvatar,
    metax,
    mthreads,
    nvidia,
    thead,
)
from gpuyard.hardware.vendors.rows import Injection, Library, Limiter, Vendor
from gpuyard.model.vendor_terms import VendorTerms

__all__ = ["VENDORS", "Injection", "Library", "Limiter", "Vendor", "Vendors", "vendors_of"]

Vendors = Mapping[str, Vendor]
VENDORS: Vendors = {
    module.ROW.name: module.ROW
    for module in (nvidia, amd, ascend, cambricon, hygon, iluvatar, metax, mthreads, thead)
}


def vendors_of(terms: Mapping[str, VendorTerms]) -> Vendors:
    """Return the rows, with what the settings change in them."""
    if not terms:
        return VENDORS
    from gpuyard.hardware.vendors.overrides import changed

    return changed(VENDORS, terms)
