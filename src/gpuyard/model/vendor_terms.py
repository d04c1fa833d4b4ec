"""What settings can change in a vendor's row."""

import re

from msgspec import Struct
from msgspec.structs import asdict

from gpuyard.model.errors import InvalidField, quote

_FIELD = r"\{(id|index|minor_number|board_number|chip_number|pci_address)\}"
_NAME = r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"
_VARIABLE = r"[A-Za-z_][A-Za-z0-9_]*", "Write a variable's name."
_QUALIFIED = rf"[a-z0-9-]+(\.[a-z0-9-]+)+/{_NAME}", "Write a name such as example.com/gpu."
_PATH = r"/[^\0\n:,]+", "Write a full path, without ':' or ','."
# A pattern, and the remedy for a value that does not match it.
_FORMS = {
    "selector_variable": _VARIABLE,
    "runtime_variable": _VARIABLE,
    "runtime": (_NAME, "Write the name that the engine has for it."),
    "runtime_class": (_NAME, "Write a RuntimeClass's name."),
    "runtime_selector": (rf"([\w.-]|{_FIELD})+", "Write text with a field, such as {index}."),
    "node": (rf"/([\w./-]|{_FIELD})+", "Write a path such as /dev/card{minor_number}."),
    **dict.fromkeys(("library_folders", "shared_nodes", "optional_nodes", "mounts"), _PATH),
}


class VendorTerms(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The settings' changes to one vendor's row. None leaves a field as it is."""

    library_folders: tuple[str, ...] | None = None
    selector_variable: str | None = None
    cdi_kind: str | None = None
    runtime: str | None = None
    runtime_variable: str | None = None
    runtime_selector: str | None = None
    shared_nodes: tuple[str, ...] | None = None
    optional_nodes: tuple[str, ...] | None = None
    node: str | None = None
    mounts: tuple[str, ...] | None = None
    resource: str | None = None
    memory_resource: str | None = None
    memory_percent_resource: str | None = None
    compute_resource: str | None = None
    runtime_class: str | None = None

    def __post_init__(self) -> None:
        for field, given in self.given().items():
            pattern, remedy = _FORMS.get(field, _QUALIFIED)
            for text in (given,) if isinstance(given, str) else given:
                if not re.fullmatch(pattern, text):
                    raise InvalidField(field, f"{quote(text)} is not possible", remedy)

    def given(self) -> dict[str, str | tuple[str, ...]]:
        return {field: value for field, value in asdict(self).items() if value is not None}
