"""What a node lists and is labelled with, in the vendors' words and for the autoscaler."""

import pytest
from msgspec.structs import replace

from gpuyard.backends.kubernetes.annotations import DEVICES, GRANT
from gpuyard.clients.kube import objects
from gpuyard.cluster import hami
from gpuyard.cluster.agent import bookings, offers
from gpuyard.cluster.agent.capacity import listed_resources
from gpuyard.cluster.agent.cards import Cards
from gpuyard.cluster.agent.kubelet import Assignment
from gpuyard.cluster.agent.labels import labels_of
from gpuyard.cluster.agent.pods import Scene
from gpuyard.cluster.config import Config
from gpuyard.cluster.marks import Marker, Marks
from gpuyard.hardware.builtin_hosts import BUILTIN_HOSTS
from gpuyard.hardware.vendors import VENDORS
from gpuyard.placement.host import Host
from tests.cluster.conftest import decoded
from tests.support.pods import container, pod

SHARED, SMALL = "nvidia.com/gpu.shared", "nvidia.com/mig-1g.10gb"


def host_named(name):
    """Any layout is handed over."""
    found = BUILTIN_HOSTS[name]()
    cards = (
        replace(x, layout=replace(x.layout, is_handed_over=True)) if "empty" in name else x
        for x in found.devices
    )
    return replace(found, devices=tuple(cards))


def scene_of(name):
    inventory = host_named(name)
    return Scene(Host(inventory), Cards(inventory, 10))


@pytest.mark.parametrize(
    ("host", "expected"),
    [
        ("mixed", {"nvidia.com/gpu": 30, "amd.com/gpu": 20, SHARED: 30}),
        ("mi300x", {"amd.com/gpu": 80, "amd.com/spx_nps1": 8}),
        ("mi300x-cpx", {"amd.com/gpu": 80, "amd.com/cpx_nps4": 64}),
        (
            "a100-mig",
            {
                "nvidia.com/gpu": 10,
                SMALL: 2,
                "nvidia.com/mig-2g.20gb": 1,
                "nvidia.com/mig-3g.40gb": 1,
            },
        ),
    ],
)
def test_devices_are_offered_under_their_vendors_names_in_shared_mode_only(host, expected):
    def counts(config):
        return {k: len(v) for k, v in offers.offers_of(scene_of(host), config, (), ()).items()}

    assert counts(Config()) == expected
    assert set(counts(Config(mode="whole"))) == {x for x in expected if x.endswith("/gpu")}


def test_an_alias_gets_exactly_its_kind_of_device(cluster):
    for name in ("a100-mig", "a100-mig-empty", "mi300x-cpx", "mi300x", "mixed"):
        cluster.node(name, host_named(name))

    def got(name, node, **limits):
        host, grants = cluster.state.nodes[node].host, cluster.place(pod(name, **limits), [node])[1]
        return [host.by_id[grant.device_id].device.name.split(maxsplit=3)[-1] for grant in grants]

    assert got("a", "a100-mig", **{SMALL: 2}) == ["PCIe MIG 1g.10gb"] * 2
    assert "no room now" in cluster.refusal(pod("b", **{SMALL: 1}), ["a100-mig"])
    assert got("c", "a100-mig-empty", **{"nvidia.com/mig-2g.20gb": 1}) == ["PCIe MIG 2g.20gb"]
    assert got("d", "mi300x-cpx", **{"amd.com/cpx_nps4": 1})[0].endswith("(cpx_nps4)")
    assert got("e", "mi300x", **{"amd.com/spx_nps1": 1}) == ["MI300X"]
    for resource in ("amd.com/cpx_nps1", "amd.com/spx_nps1"):
        assert "never" in cluster.refusal(pod("f", **{resource: 1}), ["mi300x-cpx"])
    assert "never" in cluster.refusal(pod("g", **{SHARED: 1}), ["a100-mig"])
    for at in range(30):
        cluster.place(pod(f"replica{at}", **{SHARED: 1}), ["mixed"])
    assert "no room now" in cluster.refusal(pod("h", **{SHARED: 1}), ["mixed"])


def test_without_a_grant_the_agent_serves_an_alias_beside_whole_cards():
    scene, given = scene_of("mixed"), pod("p", container("a", gpu=2), container("b", **{SHARED: 1}))
    assigned = [
        Assignment("u", "a", "nvidia.com/gpu", frozenset("xy"), "x"),
        Assignment("u", "b", SHARED, frozenset("z"), "x"),
    ]
    _, grants = bookings.as_whole_cards(
        scene.host, {}, scene.cards, decoded(given), assigned, Config()
    )
    assert [(x.container, x.whole) for x in grants] == [("a", True), ("a", True), ("b", False)]
    assert len({grant.card_id for grant in grants}) == 3


def test_what_a_vendors_plugin_gave_is_booked_device_by_device():
    def booked(host, resource, ids, nodes=()):
        own = Assignment("u", "main", resource, frozenset(ids), None, frozenset(nodes))
        (assigned,) = bookings.by_pod([own], Config()).values()
        return [
            x.device_id
            for x in bookings.cards_in_use(scene_of(host).cards, decoded(pod("p")), assigned)
        ]

    instance, card = host_named("a100-mig").devices[0].partitions[2], host_named("mixed").devices[1]
    assert booked("a100-mig", SMALL, [instance.id]) == [instance.id]
    assert booked("mixed", SHARED, [f"{card.id}::3"]) == [card.id]
    part = host_named("mi300x-cpx").devices[1].partitions[3]
    nodes = "/dev/kfd", part.render_node
    assert booked("mi300x-cpx", "amd.com/cpx_nps4", ["amdgpu_xcp_10"], nodes) == [part.id]


def test_labels_are_spelt_as_the_vendors_labellers_do():
    mixed, mig, cpx = (
        labels_of(host_named(x), VENDORS) for x in ("mixed", "a100-mig", "mi300x-cpx")
    )
    assert (
        mixed.items()
        >= {
            "nvidia.com/gpu.product": "NVIDIA-L40S",
            "nvidia.com/gpu.memory": "46068",
            "nvidia.com/gpu.count": "2",
            "nvidia.com/gpu.family": "ada-lovelace",
            "nvidia.com/gpu.compute.minor": "9",
            "nvidia.com/cuda.driver-version.major": "580",
            "amd.com/gpu.product-name": "AMD_Instinct_MI210",
            "amd.com/gpu.vram": "64G",
            "amd.com/gpu.family": "AI",
            "beta.amd.com/gpu.family.AI": "2",
        }.items()
    )
    assert (mig[f"{SMALL}.count"], mig[f"{SMALL}.memory"]) == ("2", "9728")
    assert mig[f"{SMALL}.product"] == "NVIDIA-A100-80GB-PCIe-MIG-1g.10gb"
    assert (cpx["amd.com/gpu.compute-memory-partition"], cpx["amd.com/gpu.vram"]) == (
        "cpx_nps4",
        "24G",
    )


def test_a_name_that_no_label_can_hold_costs_only_that_label():
    host = host_named("mixed")
    odd = tuple(
        replace(x, name="AMD Instinct MI250X / MI250", memory_bytes=None) for x in host.devices[3:]
    )
    found = labels_of(replace(host, devices=odd), VENDORS)
    assert [key for key in found if "product" in key or "vram" in key] == []
    assert found["amd.com/gpu.cu-count"] == "104"


def after(node, patch):
    for shown, changes in (
        (node.metadata.labels, patch.labels),
        (node.metadata.annotations, patch.annotations),
        (node.status.allocatable, patch.resources),
    ):
        shown.update(changes)
        for key in [key for key, value in changes.items() if value is None]:
            del shown[key]
    assert patch.is_shown_by(node)
    return node


def test_marks_leave_other_peoples_values_alone_and_come_off_whole():
    node = decoded({"metadata": {"labels": {"theirs": "1"}}}, objects.Node)
    labels = dict.fromkeys(("theirs", "ours", "corrected"), "2")
    marks = Marks(labels=labels, annotations={DEVICES: "{}", "a/b": "true"}, resources={"a/r": 5})
    after(node, Marker(node).patch(node, marks))
    node.metadata.labels["corrected"] = "3"
    # By another process, which knows only what the node says.
    after(node, Marker(node).patch(node, marks))
    assert node.metadata.labels == {"theirs": "1", "ours": "2", "corrected": "3"}
    after(node, Marker(node).patch(node, Marks()))
    assert node.metadata.labels == {"theirs": "1", "corrected": "3"}
    assert node.metadata.annotations == node.status.allocatable == {}


def requesting(annotations=(), **amounts):
    given = pod("p", annotations=annotations, **amounts)
    resources = given["spec"]["containers"][0]["resources"]
    resources["requests"] = resources["limits"]
    return decoded(given)


def test_a_node_never_lists_less_than_its_pods_request():
    host, cards = host_named("pcie-pairs"), "gpuyard.io/nvidia-cards"
    busy = {card.id for card in host.devices}

    def listed(pods, busy_cards=()):
        return listed_resources(host, Config(), pods, {"booked"}, busy_cards)

    assert listed({}).items() >= {"nvidia.com/gpumem": 8 * 81920, cards: 8}.items()
    assert listed({"hamis": requesting(mem=999_999)})["nvidia.com/gpumem"] == 8 * 81920 + 999_999
    assert listed({"ours": requesting({GRANT: ""}, mem=999_999)})["nvidia.com/gpumem"] == 999_999
    assert cards not in listed({}, busy)
    assert listed({"waits": requesting(**{cards: 2})}, busy)[cards] == 2
    assert listed({"booked": requesting(**{cards: 2})}, list(busy)[:2])[cards] == 8
    cut = listed_resources(host_named("a100-mig"), Config(), {}, (), ())
    assert cut["gpuyard.io/nvidia-milli"] == 4000


def test_a_full_card_keeps_a_slot_for_each_id_in_use():
    scene = scene_of("pcie-pairs")
    ids, full = list(scene.cards.by_slot_id), {card.id for card in scene.host.inventory.devices}

    def kept(*taken):
        assigned = [Assignment("u", "c", "nvidia.com/gpu", frozenset(taken), "x")]
        return set(ids) - offers.free_slots(scene, full, assigned, Config())

    assert kept(ids[3], ids[25]) == {ids[3], ids[25]}
    assert (len(kept(ids[3], "another-plugins")), len(kept())) == (2, 1)


def test_hamis_cards_are_read_in_both_of_its_forms():
    for text in (
        "GPU-a,10,16384,100,NVIDIA-Tesla T4,0,true:",
        '[{"id": "GPU-a", "devmem": 16384, "type": "NVIDIA-Tesla T4", "health": true}]',
    ):
        (card,) = hami.registered_cards({"hami.io/node-nvidia-register": text})
        assert (card.id, card.name, card.memory_bytes, card.health) == (
            "GPU-a",
            "Tesla T4",
            16 << 30,
            "healthy",
        )
    assert hami.registered_cards({"hami.io/node-nvidia-register": "[{"}) == []
