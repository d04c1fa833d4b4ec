"""A parsed document whose scalars are still text and whose parts know their line."""

from msgspec import Struct

from gpuyard.model.errors import InvalidInput


class Node(Struct, frozen=True):
    """A parsed value and its line.

    The schema, not the parser, decides what `no`, `1.10` and `22:22` mean.
    """

    value: "str | list[Node] | dict[str, Node] | None"
    line: int | None = None

    def line_of(self, field: str) -> int | None:
        """Return the line of a field such as `containers[0].gpus`, or of its nearest parent."""
        node = self
        for step in field.replace("[", ".").replace("]", "").split("."):
            if isinstance(node.value, dict) and step in node.value:
                node = node.value[step]
            elif isinstance(node.value, list) and step.isdecimal() and int(step) < len(node.value):
                node = node.value[int(step)]
            else:
                break
        return node.line


def located(source: str, line: int | None, cause: str, remedy: str) -> InvalidInput:
    return InvalidInput(f"{source}:{line}: {cause}" if line else f"{source}: {cause}", remedy)
