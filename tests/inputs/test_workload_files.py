import json

import pytest

from gpuyard import InvalidInput
from gpuyard.inputs.workload_file import opened_workload

SAMPLE = """\
name: chat
shm_size: 16Gi
init_containers:
  - {name: fetch, image: example/fetch:1, command: [fetch, /m], mounts: [{volume: m, path: /m}]}
containers:
  - name: server
    image: example/server:1
    command: [serve, --port, 8000, 1.10, 0755, no]
    env: {ANSWER: no, VERSION: 1.10, EMPTY: "", PLACE: Zürich}
    gpus: {count: 2, memory: 8 GiB, compute: 50, strict: yes, nics: no}
    ports: [22:22]
"""


@pytest.fixture
def read(tmp_path):
    def load(content):
        (tmp_path / "w.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        with opened_workload("w.yaml") as workload:
            return workload

    return load


def test_values_mean_what_was_written(read):
    (container,) = read(SAMPLE).containers
    assert container.command == ("serve", "--port", "8000", "1.10", "0755", "no")
    assert container.env == {"ANSWER": "no", "VERSION": "1.10", "EMPTY": "", "PLACE": "Zürich"}
    assert container.ports == ("22:22",)
    assert (container.gpus.count, container.gpus.strict, container.gpus.nics) == (2, True, False)
    assert container.gpus.memory_share() == (8 << 30, None)


@pytest.mark.parametrize(
    "saved",
    [
        SAMPLE.encode("utf-8-sig"),
        SAMPLE.replace("\n", "\r\n").encode("utf-16"),
        SAMPLE.encode("utf-16-le"),
        SAMPLE.encode("utf-16-be"),
        SAMPLE.encode("utf-32"),
        SAMPLE.replace("\n", "\r").encode(),
        f"---\n{SAMPLE}...\n---\n# the end\n".encode(),
    ],
    ids=["bom", "windows", "utf-16-le", "utf-16-be", "utf-32", "cr", "markers"],
)
def test_a_file_reads_the_same_however_it_was_saved(read, saved):
    assert read(saved) == read(SAMPLE)


@pytest.mark.parametrize("indent", [None, 2, "\t"])
def test_json_keeps_its_escapes_and_numbers(read, indent):
    container = {"command": ["echo", '😀 "a\\b"\t/\x7f'], "gpus": {"count": 2.0, "strict": True}}
    (found,) = read(json.dumps({"containers": [container]}, indent=indent)).containers
    assert found.command == tuple(container["command"])
    assert (found.gpus.count, found.gpus.strict) == (2, True)


def test_anchors_and_merge_keys_are_expanded(read):
    workload = read("""
x-base: &base {command: [train], env: &env {A: 1}, gpus: {count: all}}
containers:
  - {<<: *base, name: one}
  - {name: two, env: {<<: *env, B: 2}, <<: *base}
""")
    assert [(c.name, c.env, c.gpus.count) for c in workload.containers] == [
        ("one", {"A": "1"}, "all"),
        ("two", {"A": "1", "B": "2"}, "all"),
    ]


@pytest.mark.parametrize(
    ("old", "new", "start", "remedy"),
    [
        ("containers:\n  - name", "contaners:\n  - name", "5: contaners: unknown", "'containers'"),
        ("memory:", "memroy:", "10: containers[0].gpus.memroy: unknown", "'memory'"),
        ("count: 2", "count: two", "10: containers[0].gpus.count: 'two'", "whole number or 'all'"),
        ("count: 2", "count: 1.5", "10: containers[0].gpus.count: '1.5'", "whole number"),
        ("count: 2", "count: -1", "10: containers[0].gpus.count: -1", "from 0"),
        ("compute: 50", "compute: 150", "10: containers[0].gpus.compute: 150", "1 to 100"),
        ("8 GiB", "8", "10: containers[0].gpus.memory: '8' has no unit", "8Gi or 8Mi"),
        ("ANSWER: no", "ANSWER: ", "9: containers[0].env.ANSWER: nothing", "quotes"),
        ("strict: yes", "strict: maybe", "10: containers[0].gpus.strict", "true or false"),
        ("[22:22]", "22:22", "11: containers[0].ports: '22:22'", "a list"),
        ("ANSWER: no", "ANSWER: [no]", "9: containers[0].env.ANSWER: a list", "single value"),
        ("ANSWER: no", 'ANSWER: "\\0"', "9: containers[0].env.ANSWER: holds a NUL", "Remove"),
        ("name: chat", "name: ../../etc", "1: name: '../../etc'", "letters, digits"),
        ("name: chat", "name: a\nname: b", "2: 'name' is given twice", "Remove"),
        ("name: chat", "version: 2\nnovelty: 1", "1: version: 2 is newer", "Upgrade"),
        ("name: chat", "name: *nowhere", "1: unknown alias", "anchor"),
        ("name: chat", "name: &self [*self]", "1: unknown alias", "anchor"),
        (
            "name: fetch",
            "name: server",
            "6: containers[0].name: two containers are named",
            "own name",
        ),
        ("    ports", "\tports", "11: not valid YAML", "not tabs"),
        ("shm_size: 16Gi", "---", "2: a second document", "one per file"),
        ("16Gi", "16\x07Gi", "2: ", "Remove it"),
    ],
)
def test_mistakes_get_file_line_field_and_a_suggestion(read, old, new, start, remedy):
    with pytest.raises(InvalidInput) as caught:
        read(SAMPLE.replace(old, new))
    assert caught.value.cause.startswith(f"w.yaml:{start}")
    assert remedy in caught.value.remedy


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SAMPLE + "#" * (1 << 20), "larger than 1 MiB"),
        ("[" * 500_000, "nested more than 64"),
        ('{"a":' * 65 + "1" + "}" * 65, "nested more than 64"),
        (
            "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(70)),
            "nested more",
        ),
        (BOMB, "aliases expand"),
        ("# nothing\n", "is empty"),
        ("- a list", "a list is not valid here"),
        (SAMPLE.encode("latin-1"), "w.yaml:9: not valid UTF-8"),
    ],
    ids=["large", "deep", "deep json", "deep aliases", "bomb", "empty", "list", "latin-1"],
)
def test_files_that_are_refused_outright(read, content, message):
    with pytest.raises(InvalidInput, match=message):
        read(content)
