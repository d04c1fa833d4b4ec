"""The agent's parts that need no kubelet. tests/kube has those that do."""

import json
import sys
import urllib.error
import urllib.request
from pathlib import Path

import pytest

from gpuyard.cluster.agent import bookings, plugin
from gpuyard.cluster.agent.cards import Cards
from gpuyard.cluster.agent.kubelet import Assignment, Folders
from gpuyard.cluster.config import Choosing, Config
from gpuyard.hardware.builtin_hosts import BUILTIN_HOSTS
from gpuyard.inputs.settings import load_settings
from gpuyard.model.errors import GpuyardError
from gpuyard.node import shares
from gpuyard.node.context import NodeContext
from gpuyard.placement.host import Host, Use
from tests.cluster.conftest import decoded, free_port
from tests.support import nvml
from tests.support.cli import Cli, eventually
from tests.support.pods import container, init, pod


def cards_of(host, split_count=1):
    cards = Cards(BUILTIN_HOSTS[host](), split_count)
    return cards, list(cards.by_slot_id)


def prefer(cards, available, must=(), size=2, granted=(), busy=(), **choosing):
    return cards.prefer(
        "nvidia",
        set(available),
        must,
        size,
        granted=granted,
        busy=busy,
        choosing=Choosing(**choosing),
    )


def test_ids_are_stable_and_name_cards():
    cards, ids = cards_of("mixed", 2)
    first, last = cards.inventory.devices[0], cards.inventory.devices[-1]
    assert (ids[:2], ids[-1]) == ([f"{first.id}-0", f"{first.id}-1"], f"{last.pci_address}#1")
    assert cards.named_by([f"{first.id}::7", last.pci_address, "other-1"]) == [last.id, first.id]
    cards, ids = cards_of("a100-mig", 2)
    assert ids == [f"{cards.inventory.devices[0].id}-{slot}" for slot in range(4)]
    assert [("topology" in plugin._device(("x", True, node))) for node in (0, -1, None)] == [
        True,
        False,
        False,
    ]


def test_a_preference_follows_links_and_includes_what_it_must():
    cards, ids = cards_of("pcie-pairs")
    assert sorted(prefer(cards, ids, must=[ids[3]])) == sorted([ids[3], ids[1]])
    assert set(prefer(cards, [ids[0], ids[1], ids[6], ids[7], "foreign"])) == {ids[6], ids[7]}
    assert set(prefer(cards, [ids[0], ids[1], ids[6], ids[7]], bind="score")) == {ids[0], ids[1]}
    assert prefer(cards, ids, size=0) == []
    with pytest.raises(GpuyardError, match="must include 'foreign'"):
        prefer(cards, ids, must=["foreign"])
    with pytest.raises(GpuyardError, match=ids[2]):
        prefer(cards, ids, must=ids[:3])


def test_strict_affinity_refuses_a_loose_set():
    cards, ids = cards_of("pcie-pairs")
    loose = [ids[0], ids[1], ids[4]]
    assert len(prefer(cards, loose)) == 2
    with pytest.raises(GpuyardError, match="strict"):
        prefer(cards, loose, strict=True)
    with pytest.raises(GpuyardError, match="strict"):
        cards.check_strict("nvidia", ids[:2], Choosing(strict=True))
    cards.check_strict("nvidia", [ids[0], ids[2]], Choosing(strict=True))


def test_slots_come_from_the_granted_cards_or_else_from_different_ones():
    cards, ids = cards_of("mixed", 4)
    a, b, c = (card.id for card in cards.inventory.devices[:3])
    assert set(cards.named_by(prefer(cards, ids, granted=[c, a]))) == {a, c}
    assert set(cards.named_by(prefer(cards, ids, busy=[a]))) == {b, c}
    assert set(cards.named_by(prefer(cards, ids[2:5]))) == {a, b}
    assert len(prefer(cards, ids[:2])) == 2


def whole_cards(host, uses, given, **ids):
    cards, _ = cards_of(host, 4)
    assigned = [
        Assignment("u", name, "nvidia.com/gpu", frozenset(own), "x") for name, own in ids.items()
    ]
    plan = bookings.as_whole_cards(
        Host(cards.inventory), uses, cards, decoded(given), assigned, Config()
    )
    return [(grant.container, grant.device_label) for grant in plan[1]]


def test_without_a_grant_slots_become_distinct_idle_cards():
    cards, ids = cards_of("mixed", 4)
    given = pod("p", container("a"), container("b"), inits=[init("i", gpu=1)])
    assert whole_cards("mixed", {}, given, a=ids[:2], b=ids[2:3]) == [
        ("a", "nvidia:0"),
        ("a", "nvidia:1"),
        ("b", "nvidia:2"),
    ]
    assert whole_cards("mixed", {}, given, i=ids[8:9], a=ids[8:9]) == [
        ("a", "nvidia:2"),
        ("i", "nvidia:2"),
    ]
    shared = {card.id: Use(holders=("share",)) for card in cards.inventory.devices[:2]}
    assert (
        whole_cards("mixed", shared, given, a=ids[:1])
        == whole_cards("mixed", shared, given, a=["foreign"])
        == [("a", "nvidia:2")]
    )
    assert len(whole_cards("a100-mig", {}, given, a=cards_of("a100-mig", 4)[1][:1])) == 4


def book_a_pod(kubelet_root):
    ctx, (cards, ids) = NodeContext(load_settings(simulate="dgx-h100")), cards_of("dgx-h100")
    given = pod("p", gpu=1)
    given["metadata"] |= {"uid": "1234-abcd", "namespace": "team"}
    found, assigned = (
        decoded(given),
        [Assignment("1234-abcd", "main", "nvidia.com/gpu", frozenset(ids[:1]), None)],
    )
    plan = bookings.as_running(cards.host, found, bookings.cards_in_use(cards, found, assigned))
    holder = bookings.holder(
        Folders(host_root="", kubelet_root=str(kubelet_root), plugin_folder="", cdi_folder="")
    )
    bookings.book(ctx, cards.host, "1234-abcd", found.metadata, found, holder, 0, lambda uses: plan)
    return ctx


def test_a_pod_keeps_its_limits_if_the_agent_died_between_booking_and_backup(cli, tmp_path):
    (folder := tmp_path / "pods/1234-abcd").mkdir(parents=True)
    ctx = book_a_pod(tmp_path)
    Path(ctx.ledger.lifelines.path, "1234-abcd.json").unlink()
    (share := Path(ctx.user_folder.shown_path, "shares/1234-abcd_main")).mkdir(parents=True)
    shares.sweep(ctx)
    assert share.exists()
    folder.rmdir()
    shares.sweep(ctx)
    assert not share.exists()


def test_a_pods_booking_outlasts_the_agent_but_not_its_folder(cli, tmp_path):
    book_a_pod(tmp_path)
    assert cli.states() == {"p": "running"}
    (tmp_path / "pods/1234-abcd").mkdir(parents=True)
    assert "in use by team/p" in cli("run", "--no-wait", "--device", "0", "true", status=75).stderr
    assert "Use kubectl" in cli("stop", "team/p", status=1).stderr
    (tmp_path / "pods/1234-abcd").rmdir()
    assert cli.states() == {}


LOOKER = """
import json, sys
from gpuyard.cluster.agent.hardware import Hardware
from gpuyard.cluster.config import Config
from gpuyard.inputs.settings import load_settings
hardware = Hardware(load_settings(), Config(recovery_seconds=2, exclude_devices=("2",)))
for _ in sys.stdin:
    print(json.dumps({c.id[8:12]: c.health_reason for c in hardware.look().devices}), flush=True)
"""


def test_only_a_real_fault_takes_a_card_out_and_it_comes_back(driver, tmp_path):
    cli = driver([], init=nvml.VERSION_MISMATCH)
    looker = Cli(cli.folder, cli.env, [sys.executable, "-c"]).start(LOOKER)
    cli.started.append(looker)

    def look():
        print(file=looker.stdin, flush=True)
        return json.loads(looker.stdout.readline())

    def announce(card, xid):
        (path := tmp_path / "nvml.txt.xid").write_text(f"{card} {xid}\n")
        eventually(lambda: not path.exists())

    sound, cards = {"0000": "", "0001": ""}, [nvml.card(at) for at in range(3)]
    assert look() == {}
    driver(cards)
    assert look() == sound
    announce(0, 31)
    announce(1, 79)
    assert eventually(lambda: (found := look())["0001"] and found) == {"0000": "", "0001": "Xid 79"}
    eventually(lambda: look() == sound)
    driver([nvml.card(0, uuid=nvml.GPU_IS_LOST), *cards[1:]])
    assert [bool(reason) for reason in look().values()] == [True, False]
    driver(cards, init=nvml.VERSION_MISMATCH)
    assert all("version mismatch" in reason for reason in look().values())
    driver(cards)
    assert look() == sound


def test_an_agent_that_cannot_register_fails_its_liveness_check(no_cluster, tmp_path):
    def probe():
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            return opener.open(f"http://127.0.0.1:{port}/healthz").read()
        except urllib.error.HTTPError as error:
            return error.read()
        except OSError:
            return b""

    port, host = free_port(), tmp_path / "host.json"
    (tmp_path / "c.yaml").write_text("unregistered_seconds: 0.5")
    folders = [f"--{name}={tmp_path}" for name in ("kubelet-root", "plugin-folder", "cdi-folder")]
    flags = "--node=n", "--cluster-config=c.yaml", f"--health-listen=127.0.0.1:{port}", *folders
    agent = no_cluster.start("--simulate", host, "kube", "agent", *flags)
    # It waits for hardware that cannot be read yet.
    assert eventually(probe) == b"ok\n"
    host.write_text(no_cluster("--simulate", "dgx-h100", "snapshot").stdout)
    eventually(lambda: probe() == b"nvidia.com/gpu is not registered with the kubelet\n")
    agent.terminate()
    assert (agent.wait(), "Traceback" in agent.stderr.read()) == (0, False)


ENDED = """
import json
from gpuyard.cluster.agent.hardware import Hardware
from gpuyard.cluster.config import Config
from gpuyard.inputs.settings import load_settings
hardware = Hardware(load_settings(), Config())
used = lambda found: [card.reading.memory_used_bytes >> 20 for card in found.devices]
before = used(hardware.look()), used(hardware.without_ended())
print(json.dumps(before), flush=True)
input()
print(json.dumps(used(hardware.without_ended())))
"""


def test_a_process_that_has_ended_since_the_last_look_holds_nothing(driver):
    cli = driver([])
    del cli.env["GPUYARD_SYSROOT"]
    sleeper = Cli(cli.folder, cli.env, ["sleep"]).start("600")
    cards = [nvml.card(0, used_mib=900, compute=nvml.processes((sleeper.pid, 900))), nvml.card(1)]
    nvml.write_state(cli.folder / "nvml.txt", cards)
    looker = Cli(cli.folder, cli.env, [sys.executable, "-c"]).start(ENDED)
    cli.started += [sleeper, looker]
    assert json.loads(looker.stdout.readline()) == [[900, 0], [900, 0]]
    sleeper.kill(), sleeper.wait()
    assert json.loads(looker.communicate("\n")[0]) == [0, 0]
