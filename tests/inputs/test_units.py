import pytest

from gpuyard import Gpus, InvalidInput
from gpuyard.model.units import format_ranges, parse_ranges


@pytest.mark.parametrize(
    ("text", "size_bytes"),
    [
        *((text, 8 << 30) for text in ("8Gi", "8 GiB", "8gib", " 8\u00a0GiB ", "8192Mi", "8g")),
        *((text, 8 * 10**9) for text in ("8GB", "8 gb", "8G", "8000MB", "8000000000B")),
        ("1.5Gi", 3 << 29),
        (".5Ti", 1 << 39),
    ],
)
def test_sizes_are_parsed_to_bytes(text, size_bytes):
    assert Gpus(memory=text).memory_share() == (size_bytes, None)


@pytest.mark.parametrize(
    "memory",
    [
        "8",
        8,
        8.5,
        "",
        "Gi",
        "0Gi",
        "-1Gi",
        "8Gx",
        "8,5Gi",
        "1e3Mi",
        "0%",
        "101%",
        "nan%",
        "9" * 99 + "Gi",
    ],
)
def test_what_is_not_a_size_is_refused(memory):
    with pytest.raises(InvalidInput, match=r"^memory: "):
        Gpus(memory=memory)


def test_ranges_are_parsed_and_formatted():
    assert parse_ranges("0-2,5") == [0, 1, 2, 5]
    assert format_ranges([5, 1, 0, 2]) == "0-2,5"
