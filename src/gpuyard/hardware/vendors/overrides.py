"""Vendors' rows, with what the settings change in them."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from gpuyard.hardware.vendors.rows import Injection, Vendor
from gpuyard.model import checks
from gpuyard.model.errors import InvalidField
from gpuyard.model.vendor_terms import VendorTerms

_RESOURCE_FIELDS = {
    "resource": "count",
    "memory_resource": "memory",
    "memory_percent_resource": "memory_percent",
    "compute_resource": "compute",
    "runtime_class": "runtime_class",
}


def changed(rows: Mapping[str, Vendor], terms: Mapping[str, VendorTerms]) -> dict[str, Vendor]:
    for name in terms:
        checks.check_choice(name, f"vendors.{name}", rows)
    found = {name: _row(row, terms[name]) if name in terms else row for name, row in rows.items()}
    names = [x for row in found.values() for x in row.resources.names()]
    kinds = [row.injection.cdi_kind for row in found.values()]
    for name in terms:
        row = found[name]
        for own, every in ((row.resources.names(), names), ([row.injection.cdi_kind], kinds)):
            for twice in (each for each in own if every.count(each) > 1):
                raise InvalidField(f"vendors.{name}", f"{twice} has two meanings", "Rename one.")
    return found


def _row(row: Vendor, terms: VendorTerms) -> Vendor:
    given: dict[str, Any] = terms.given()
    injection = {key: given[key] for key in Injection.__struct_fields__ if key in given}
    resources = {own: given[key] for key, own in _RESOURCE_FIELDS.items() if key in given}
    library = row.library
    if terms.library_folders is not None:
        if library is None:
            field = f"vendors.{row.name}.library_folders"
            raise InvalidField(field, f"{row.title} is read without a library", "Leave it out.")
        library = replace(library, folders=terms.library_folders)
    row = replace(
        row,
        library=library,
        selector_variable=terms.selector_variable or row.selector_variable,
        injection=replace(row.injection, **injection),
        resources=replace(row.resources, **resources),
    )
    if row.injection.runtime and not row.injection.runtime_variable:
        problem = "nothing would tell that runtime which devices to give"
        raise InvalidField(f"vendors.{row.name}.runtime", problem, "Set runtime_variable too.")
    return row
