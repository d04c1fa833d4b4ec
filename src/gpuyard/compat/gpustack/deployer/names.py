"""Names that are too long or too free for gpuyard or a cluster, such as a model's with a suffix."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256

from gpuyard.compat.gpustack import envs
from gpuyard.model import checks

_LABEL_VALUE = r"([A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?)?"
_STEM_CHARACTERS, _DIGEST_CHARACTERS = 50, 12


def _shortened(text: str) -> str:
    stem = re.sub(r"[^A-Za-z0-9._-]+", "-", text).lstrip("._-")[:_STEM_CHARACTERS]
    digest = sha256(text.encode(errors="backslashreplace")).hexdigest()[:_DIGEST_CHARACTERS]
    return f"{stem}-{digest}" if stem else digest


def own_name(name: str) -> str:
    """Return what gpuyard calls the workload or container of this name."""
    checks.check_text(name, "name")
    return name if checks.is_name(name) or not name.strip() else _shortened(name)


def label_value(value: str) -> str:
    """Return a value that Kubernetes takes for a label, which is this one if possible."""
    return value if re.fullmatch(_LABEL_VALUE, value) else _shortened(value)


def _annotation() -> str:
    return f"{envs.read('DEPLOY_LABEL_PREFIX')}/original-names"


def recording(originals: Mapping[str, str]) -> dict[str, str]:
    """Return the annotation from which a status restores the caller's names, if any changed."""
    changed = {own: given for own, given in originals.items() if own != given}
    return {_annotation(): json.dumps(changed, sort_keys=True)} if changed else {}


def recorded(annotations: Mapping[str, str]) -> dict[str, str]:
    """Return the caller's names by gpuyard's. Anyone may have edited a pod's annotation."""
    with suppress(ValueError, AttributeError):
        found = json.loads(annotations.get(_annotation(), "{}"))
        return {own: str(given) for own, given in found.items()}
    return {}
