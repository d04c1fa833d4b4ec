"""Workload files."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from gpuyard.inputs import schema, yaml_reader
from gpuyard.inputs.nodes import Node
from gpuyard.inputs.text import read_file
from gpuyard.model.containers import Container
from gpuyard.model.errors import InvalidField, NeverFits
from gpuyard.model.workloads import WORKLOAD_FILE_VERSION, Workload

Reading = AbstractContextManager[Workload]
# Is asked about a file that is not valid as ours. None if it is not of that format either.
OtherFormat = Callable[[Node], Reading | None]


@contextmanager
def opened_workload(path: str, other_format: OtherFormat = lambda root: None) -> Iterator[Workload]:
    """Read a workload. A field that is refused later, inside the block, also gets its line."""
    source = "stdin" if path == "-" else path
    root = yaml_reader.parse(read_file(path), source)
    with schema.locating(root, source):
        schema.check_version(root, WORKLOAD_FILE_VERSION)
        try:
            reading: Reading | None = nullcontext(schema.build(Workload, root))
        except InvalidField:
            if isinstance(root.value, dict) and {"apiVersion", "kind"} <= root.value.keys():
                problem = "this is a Kubernetes manifest, and no workload file"
                raise InvalidField("kind", problem, "Give it to kubectl apply.") from None
            if not (reading := other_format(root)):
                _refuse_misplaced_field(root)
                raise
        assert reading
        try:
            with reading as workload:
                yield workload
        except NeverFits as error:
            field = f"{workload.field_of(error.container)}.gpus"
            error.cause = f"{source}:{root.line_of(field)}: {field}: {error.cause}"
            raise


def _refuse_misplaced_field(root: Node) -> None:
    for name in root.value if isinstance(root.value, dict) else ():
        if name == "services":
            remedy = "List its services under `containers`, as in examples/."
            raise InvalidField(
                name, "this is a Compose file, and no workload file", remedy
            ) from None
        if name in Container.__struct_fields__ and name not in Workload.__struct_fields__:
            raise InvalidField(
                name, "belongs to a container", "Put it under `containers`."
            ) from None
