"""Node and pod lists in CSV, plain or gzipped, however a spreadsheet saved them."""

import csv
import io
import re
from collections.abc import Iterator, Sequence

from gpuyard.inputs.text import decode, read_bytes
from gpuyard.model.errors import InvalidInput, quote
from gpuyard.model.requests import MOST_DEVICES
from gpuyard.model.traces import TraceNode, TracePod

_MOST_BYTES = 1 << 30
_DELIMITERS = ",;\t"
_MOST_TITLE_ROWS = 20
_MOST_CARDS = 64
_MOST_AMOUNT = 1 << 32
_ALIASES = {"sn": "name"}


class _Row:
    def __init__(self, place: str, cells: dict[str, str], delimiter: str) -> None:
        self._place, self._cells, self._delimiter = place, cells, delimiter

    def error(self, column: str, problem: str, remedy: str) -> InvalidInput:
        return InvalidInput(f"{self._place}, column {column}: {problem}", remedy)

    def text(self, column: str) -> str:
        return self._cells.get(column, "")

    def decimal(self, column: str) -> float | None:
        if not (text := self.text(column)):
            return None
        # Where cells are parted by semicolons, the decimal mark is a comma.
        plain = text if self._delimiter == "," else text.replace(",", ".")
        is_grouped = re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", text)
        if is_grouped and not column.endswith("_time"):
            raise self.error(
                column, f"{quote(text)} is ambiguous", "Leave out separators of thousands."
            )
        if not re.fullmatch(r"\+?\d{1,20}(\.\d*)?([eE]\+?\d{1,2})?", plain, re.ASCII):
            raise self.error(column, f"{quote(text)} is not a number", "Write one, 0 or more.")
        return float(plain)

    def optional(self, column: str, least: int = 0, most: int = _MOST_AMOUNT) -> int | None:
        value = self.decimal(column)
        if value is not None and not (value.is_integer() and least <= value <= most):
            problem = f"{quote(self.text(column))} is not possible"
            raise self.error(column, problem, f"Use a whole number from {least} to {most}.")
        return None if value is None else int(value)

    def number(self, column: str, most: int = _MOST_AMOUNT) -> int:
        if (value := self.optional(column, 0, most)) is None:
            raise self.error(column, "is empty", "Write a number.")
        return value


def _text_of(path: str) -> str:
    data = read_bytes(path, _MOST_BYTES)
    if data.startswith(b"\x1f\x8b"):
        import gzip
        import zlib

        try:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(_MOST_BYTES + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise InvalidInput(
                f"{path} is a damaged gzip file: {error}", "Copy it again."
            ) from None
        if len(data) > _MOST_BYTES:
            raise InvalidInput(f"{path} unpacks to more than 1 GiB", "Replay a part of it.")
    if data.startswith(b"PK\x03\x04"):
        raise InvalidInput(f"{path} is a workbook or a zip archive", "Save it as CSV.")
    return decode(data, path)


def _records(text: str, delimiter: str, path: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                yield reader.line_num, stripped
    except csv.Error as error:
        raise InvalidInput(f"{path}, row {reader.line_num}: {error}", "Check its quotes.") from None


def _column_name(cell: str) -> str:
    name = re.sub(r"[\s-]+", "_", cell.lower())
    return _ALIASES.get(name, name)


def _rows(path: str, required: Sequence[str]) -> Iterator[_Row]:
    """Yield the rows. The header is the early row that, by any delimiter, has most columns."""
    text = _text_of(path)
    tries = [
        (
            len(set(required).intersection(header := list(map(_column_name, cells)))),
            -number,
            each,
            header,
        )
        for each in _DELIMITERS
        for _, (number, cells) in zip(
            range(_MOST_TITLE_ROWS), _records(text[: 1 << 16], each, path), strict=False
        )
    ]
    _, negated_number, delimiter, header = max(tries, default=(0, -1, ",", []))
    for column in required:
        if header.count(column) != 1:
            problem = "is there twice" if column in header else "is missing"
            place = f"{path}, row {-negated_number}, column {column}"
            raise InvalidInput(f"{place}: {problem}", f"The header needs: {', '.join(required)}.")
    seen: dict[str, int] = {}
    for number, cells in _records(text, delimiter, path):
        if number <= -negated_number:
            continue
        row = _Row(f"{path}, row {number}", dict(zip(header, cells, strict=False)), delimiter)
        if any(cells[len(header) :]):
            raise row.error(
                str(len(header) + 1), "has no header", f"Quote cells that hold {delimiter!r}."
            )
        if not (name := row.text("name")):
            raise row.error("name", "is empty", "Give each row a name.")
        if re.fullmatch(r"(?i)(grand )?(totals?|sum):?", name):
            raise row.error("name", f"{quote(name)} looks like a row of sums", "Remove that row.")
        if seen.setdefault(name, number) != number:
            raise row.error(
                "name", f"{quote(name)} is also in row {seen[name]}", "Give each its own."
            )
        yield row


def read_nodes(path: str, *, needs_sizes: bool = False) -> list[TraceNode]:
    nodes = []
    for row in _rows(path, ("name", "cpu_milli", "memory_mib", "gpu")):
        cards, size_mib = row.number("gpu", _MOST_CARDS), row.optional("gpu_memory_mib", 1, 1 << 24)
        if needs_sizes and cards and size_mib is None:
            raise row.error(
                "gpu_memory_mib", "is missing", "Pods ask for sizes, so give each card's."
            )
        nodes.append(
            TraceNode(
                name=row.text("name"),
                cpu_milli=row.number("cpu_milli"),
                memory_mib=row.number("memory_mib"),
                gpu=cards,
                model=row.text("model"),
                gpu_memory_mib=size_mib,
            )
        )
    if not any(node.gpu for node in nodes):
        raise InvalidInput(f"{path} lists no GPU", "Add a row with a gpu of 1 or more.")
    return nodes


def read_pods(path: str, *, needs_times: bool = False) -> list[TracePod]:
    required = "name", "cpu_milli", "memory_mib", "num_gpu", "gpu_milli"
    times = ("creation_time", "deletion_time") if needs_times else ()
    return [_pod(row, needs_times) for row in _rows(path, (*required, *times))]


def _pod(row: _Row, needs_times: bool) -> TracePod:
    cards, size_mib = (
        row.number("num_gpu", MOST_DEVICES),
        row.optional("gpu_memory_mib", 0, 1 << 24),
    )
    milli = row.optional("gpu_milli", 0, 1000) or 0
    if cards and not (milli or size_mib):
        raise row.error("gpu_milli", f"asks for nothing of {cards} cards", "Use 1 to 1000.")
    if milli and not cards:
        raise row.error("num_gpu", f"is 0, but gpu_milli is {milli}", "Make both 0, or neither.")
    began = row.decimal("creation_time") if needs_times else None
    ended = row.decimal("deletion_time") if needs_times else None
    if needs_times and began is None:
        raise row.error("creation_time", "is empty", "Write when it arrives, in seconds.")
    if began is not None and ended is not None and ended < began:
        raise row.error(
            "deletion_time", "is before its creation_time", "Correct it, or leave it empty."
        )
    return TracePod(
        name=row.text("name"),
        cpu_milli=row.number("cpu_milli"),
        memory_mib=row.number("memory_mib"),
        num_gpu=cards,
        gpu_milli=milli,
        gpu_spec=tuple(sorted({each.strip() for each in row.text("gpu_spec").split("|")} - {""})),
        gpu_memory_mib=size_mib or None,
        gpu_compute_percent=row.optional("gpu_compute_percent", 0, 100),
        creation_time=began,
        deletion_time=ended,
    )
