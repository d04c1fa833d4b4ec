"""Names, namespaces and labels."""

import re
from collections.abc import Iterable, Mapping

from gpuyard.model import checks
from gpuyard.model.errors import InvalidField, quote

DEFAULT_NAMESPACE = "default"
# With `mirror`, the name of the container or pod that gpuyard itself runs in.
SELF = "self"
OWN_LABEL_PREFIX = "gpuyard."
LABEL_KEY = r"\w[\w./-]{0,252}"


def qualify(name: object, namespace: str) -> str:
    """Return the key of `name` or `namespace/name`. The default namespace is left out of it."""
    if isinstance(name, str) and (task := split_task(name)):
        return task_name(qualify(task[0], namespace), task[1])
    if isinstance(name, str) and name.count("/") == 1:
        given, short = name.split("/")
        if checks.is_name(given) and checks.is_name(short):
            namespace, name = given, short
    return join(namespace, checks.check_name(name))


def task_name(array: str, task_id: int) -> str:
    return f"{array}[{task_id}]"


def split_task(name: str) -> tuple[str, int] | None:
    """Split `NAME[7]` into the array's name and the task's id. None for any other name."""
    match = re.fullmatch(r"([^\[]+)\[([0-9]{1,9})\]", name) if name.endswith("]") else None
    return (match[1], int(match[2])) if match else None


def join(namespace: str, name: str) -> str:
    """Join a namespace and a name into a key, unchecked.

    A pod's name can be longer than ours, and any member writes the ledger.
    """
    return name if namespace == DEFAULT_NAMESPACE else f"{namespace}/{name}"


def split(key: str) -> tuple[str, str]:
    """Split a key into its namespace and name."""
    namespace, _, name = key.rpartition("/")
    return namespace or DEFAULT_NAMESPACE, name


def parse_selector(terms: Iterable[str]) -> dict[str, str | None]:
    """Parse terms of `KEY=VALUE`, or a bare `KEY` for any value."""
    selector: dict[str, str | None] = {}
    for term in terms:
        key, has_value, value = term.partition("=")
        if not key:
            raise InvalidField("label", f"{quote(term)} has no key", "Write KEY or KEY=VALUE.")
        selector[key] = value if has_value else None
    return selector


def matches(labels: Mapping[str, str], selector: Mapping[str, str | None]) -> bool:
    return all(key in labels and value in (None, labels[key]) for key, value in selector.items())
