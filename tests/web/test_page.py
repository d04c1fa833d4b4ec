"""The page, in headless Chromium."""

import re
from pathlib import Path

import pytest
from axe_playwright_python.sync_playwright import Axe
from msgspec.structs import replace
from playwright.sync_api import expect

from gpuyard.model.statuses import TaskCounts
from tests.web.browser import card, row, texts
from tests.web.clusters import Listed
from tests.web.ledgers import HOUR
from tests.web.scene import BOB, MARKED, USERS

MARKUP = '<img src=x onerror="window.hit=1"><script>window.hit=1</script>'
STICKING_OUT = """[...document.querySelectorAll("body *")]
    .filter(x => x.getBoundingClientRect().right > innerWidth && !x.closest(".bar, thead"))
    .map(x => x.className || x.tagName)"""


@pytest.fixture
def visit(island, cli):
    with island.visits(cli) as open_page:
        yield open_page


def test_a_busy_host_shows_its_cards_timeline_queue_and_week(busy, visit, cli):
    page = visit()
    assert texts(page.locator(".tile b")) == ["0", "534", "5", "1"]
    assert texts(card(page, "GPU 2").locator(".figures dd")) == [
        "34 GiB",
        "22 GiB",
        "0 GiB",
        "24 GiB",
    ]
    assert texts(card(page, "GPU 2").locator("li")) == [
        "bob embeddings 24 GiB",
        "dara eval-suite 32 GiB",
    ]
    assert "Outside 22 GiB" in texts(card(page, "GPU 6"))[0]
    assert re.match(r"eve notebook Idle 1 h 4\d min", texts(page.locator(".card.idle li"))[0])

    now_x = page.locator(".now").bounding_box()["x"] + 1
    hour_px = row(page, "GPU 0").locator(".track").bounding_box()["width"] / 24

    def hours(bar):
        box = bar.bounding_box()
        return [round((x - now_x) / hour_px, 1) for x in (box["x"], box["x"] + box["width"])]

    ran, runs, waits = (row(page, "GPU 0").locator(x).last for x in (".ended", ".running", ".firm"))
    assert [hours(ran)[1], hours(runs), hours(waits)] == [
        -5,
        [-5, pytest.approx(3, abs=0.2)],
        pytest.approx([3, 8], abs=0.2),
    ]
    assert re.search(
        r"dara ablation.*Starts by .*\(firm\)", waits.get_attribute("aria-label"), re.S
    )
    assert "(a guess)" in row(page, "GPU 7").locator(".running").get_attribute("aria-label")
    user_and_colour = "[x.querySelector('b').textContent, x.style.getPropertyValue('--user')]"
    colours = page.locator(".bar:not(.closed)").evaluate_all(
        f"all => all.map(x => {user_and_colour})"
    )
    assert len(set(map(tuple, colours))) == len({colour for _, colour in colours}) == 5

    waiting = [x["name"] for x in sorted(cli.json("ps"), key=lambda x: x["queue_position"] or 99)]
    assert [text.split()[0] for text in texts(page.locator("td.job"))][:4] == waiting[:4]
    assert "At most 2 of its tasks may run at once" in texts(page.locator("td.why"))[1]
    assert "34 of 40" in texts(page.locator(".array"))[0]
    assert "31 succeeded 3 failed 2 running 4 queued" in texts(page.locator(".array"))[0]

    total = cli.json("report")["total"]
    shown = texts(page.locator(".totals tbody tr").last.locator(".figure"))
    assert float(shown[0]) == pytest.approx(total["booked_gpu_hours"], abs=1)
    assert (shown[1].split()[0], shown[3]) == (f"{total['used_gpu_hours']:.0f}", str(total["jobs"]))


def test_names_stay_text_and_fit_a_phone(busy, visit):
    names = MARKUP, "W" * 5000, "\u202eevil\x1b[2J", "__proto__"
    with busy.table() as table:
        for at, name in enumerate(names):
            table.put(busy.entry(MARKED, name, [2], share_gib=1))
            table.put(waiter := busy.entry(MARKED, name + "2", 8))
            table.put(replace(waiter, id=f"array-{at}", tasks=TaskCounts(queued=1), tasks_left=1))
            busy.ran(MARKED, name, [6], busy.now - (at + 1) * HOUR, HOUR)
    page = visit()
    page.locator("#timeline .bar.running", has_text="onerror").focus()
    for place in ("#now", "#timeline", ".queue", ".arrays", "#tip"):
        text = page.locator(place).text_content()
        assert '<img src=x onerror="window.hit=1">' in text
        assert USERS[MARKED] in text
        assert "\u202e" not in text
    assert USERS[MARKED] in page.locator("#week").text_content()
    assert (page.locator("main :is(img, script)").count(), page.evaluate("window.hit")) == (0, None)
    page.keyboard.press("Escape")
    for width in (1360, 870, 390, 320):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate(STICKING_OUT) == [], width


def test_it_updates_by_itself_and_keeps_the_keyboards_place(busy, visit):
    page = visit()
    focused, keys = page.locator(":focus"), page.keyboard
    page.get_by_role("button", name="10 d").focus()
    keys.press("Tab")
    expect(page.locator("#tip")).to_contain_text("ann pretrain-7b")
    for key, title in (("ArrowRight", "ablation"), ("ArrowLeft", "7b"), ("ArrowDown", "7b")):
        keys.press(key)
        expect(focused).to_contain_text(title)
    place = focused.get_attribute("data-key")
    assert place.startswith("GPU 1 ")
    with busy.table() as table:
        busy.ran(BOB, "earlier", [1], busy.now - 8.5 * HOUR, HOUR)
        table.put(busy.entry(BOB, "newcomer", 8))
    expect(page.locator(".queue")).to_contain_text("newcomer")
    assert focused.get_attribute("data-key") == place
    keys.press("Tab")
    assert focused.evaluate("x => x.closest('section').id") == "queue"

    page.get_by_role("button", name="bob", exact=True).press("Enter")
    assert set(texts(page.locator("td.owner .user"))) == {"bob"}
    page.get_by_role("button", name="1 h", exact=True).press("Space")
    page.reload()
    expect(page.locator("[aria-pressed=true]")).to_have_text(["bob", "1 h"])


def test_axe_finds_nothing_in_light_or_dark_and_patterns_stand_for_colours(busy, visit):
    page, backgrounds = visit(), set()
    for scheme, width in (("light", 1360), ("dark", 390)):
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 800})
        found = Axe().run(page)
        assert found.violations_count == 0, found.generate_report()
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2
    page.emulate_media(forced_colors="active")
    pattern = """x => {
        const style = getComputedStyle(x);
        return [style.backgroundImage.split("(")[0], style.boxShadow.includes("inset")];
    }"""
    parts = page.locator("#now .legend .swatch").evaluate_all(f"all => all.map({pattern})")
    assert len(set(map(tuple, parts))) == 4
    firm, guess = (page.locator(x).first.evaluate(pattern)[0] for x in (".bar.firm", ".bar.guess"))
    assert (firm, guess) == ("none", "linear-gradient")


def test_empty_and_broken_states_say_what_is_wrong_and_it_recovers(books, visit, cli):
    page = visit()
    assert texts(page.locator(".empty, .note")) == [
        "Nothing ran, runs or is expected in this range.",
        "Nobody is waiting.",
        "Nothing has run in the last 7 days.",
    ]
    (ledger := Path(books.ctx.folder.ledger_file)).write_text("not a database" * 99)
    alert = page.get_by_role("alert")
    expect(alert).to_contain_text(re.compile("is damaged.*This is how it was at"))
    ledger.unlink()
    cli.hold("real-job")
    expect(page.locator(".holders")).to_contain_text("real-job")
    expect(alert).to_be_empty()
    page.server.stop()
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    expect(alert).to_contain_text("gpuyard web does not answer")


def test_a_host_without_a_gpu_says_so(cli, sysfs, visit):
    del cli.env["GPUYARD_SIMULATE"]
    cli.env["GPUYARD_SYSROOT"] = str(sysfs.root)
    page = visit()
    assert texts(page.locator("#now .empty, #now code, .tile")) == [
        "No GPU was found. gpuyard devices says what was tried.",
        "gpuyard devices",
    ]


def test_partitions_and_a_cordoned_card(cli, visit):
    cli.env["GPUYARD_SIMULATE"] = "a100-mig"
    cli.hold("small", "--gpu-memory", "15Gi")
    page = visit(listen=":0")
    assert texts(page.locator(".partition .model"))[-1].endswith(" 2 free")
    cli("cordon", "0", "--reason", "<b>fan</b>")
    page.wait_for_selector(".card.faulty")
    assert "small" in texts(page.locator(".partition", has_text="2g.20gb"))[0]
    assert page.locator(".partition").count() == 4
    assert texts(page.locator(".card.faulty .fault")) == ["cordoned by root: <b>fan</b>"]
    assert sorted(texts(row(page, "GPU 0").locator(".bar")))[0] == "Out of service"
    assert "there is no login" in page.server.stop()


def test_a_cluster_has_its_past_its_future_and_its_week(bare_cli, island, visit):
    listed = Listed()
    listed.node("n1", 2)
    listed.node("n2", 1, has_agent=False)
    listed.ran(MARKUP, "old", "n1", [0], -3 * HOUR, HOUR, wait=120, busy=40)
    listed.ran("ml", "elsewhere", "removed", [0], -5 * HOUR, 2 * HOUR)
    listed.runs("ml", "runs", "n1", [0], since=-HOUR, limit=2 * HOUR, used_gib=30)
    stuck = listed.runs("web", "idles", "n1", [1], since=-HOUR, idle=-1800, limit=5 * HOUR)
    state = {"waiting": {"reason": "CreateContainerError", "message": "secret-output"}}
    stuck["status"]["containerStatuses"][0] |= {"state": state, "ready": False}
    listed.waits("ml", "next", node="n1", since=-90, why=MARKUP)
    listed.waits("ml", "later", node="n1")
    assert "secret-output" in str(listed.look().statuses)
    listed.serve(bare_cli, island.enter)
    page = visit("--on", "kubernetes")
    assert texts(page.locator("#now h3")) == ["n1:0", "n1:1", "n2#0"]
    assert "Used 30 GiB Reserved 50 GiB" in texts(card(page, "n1:0"))[0]
    assert "web idles Idle 30 min" in texts(card(page, "n1:1"))[0]
    bars = row(page, "n1:0").locator(".bar")
    kinds = [each.get_attribute("class").split()[1] for each in bars.all()]
    assert list(zip(kinds, texts(bars), strict=True)) == [
        ("ended", f"{MARKUP} old"),
        ("running", "ml runs"),
        ("firm", "ml next"),
        ("guess", "ml later"),
    ]
    assert texts(page.locator("#queue td.why"))[0] == MARKUP
    week = zip(*(texts(page.locator(f"#week td:nth-child({at})")) for at in (1, 3)), strict=True)
    assert dict(week) == {"ml": "3", "web": "1", MARKUP: "1", "Everyone": "5"}
    assert "The history leaves out n2" in texts(page.locator(".notices"))[0]
    assert "secret" not in page.evaluate("fetch('dashboard.json').then(reply => reply.text())")
    assert page.evaluate("window.hit") is None


def test_a_large_cluster_shows_one_node_at_a_time_with_its_past(bare_cli, island, visit):
    listed = Listed()
    for node in ("n1", "n2", "n3", "n4", "a-node-with-a-long-name"):
        listed.node(node)
        listed.ran("ml", f"on-{node}", node, [0], -2 * HOUR, HOUR)
    listed.runs("ml", "runs", "n1", [1], since=-5 * HOUR, idle=-HOUR)
    listed.serve(bare_cli, island.enter)
    page = visit("--on", "kubernetes")
    expect(page.locator(".bar.ended")).to_have_text("ml on-n1")
    assert texts(page.locator(".nodes .detail")) == ["7 of 8 free · idle", *["8 of 8 free"] * 4]
    page.get_by_role("button", name="long-name").press("Enter")
    expect(page.locator(".bar.ended")).to_have_text("ml on-a-node-with-a-long-name")
    assert page.locator("#now .card").count() == page.locator("#timeline .row").count() == 8
    assert page.locator(".row-label").last.evaluate("x => x.scrollWidth <= x.clientWidth")
    assert Axe().run(page).violations_count == 0
    page.set_viewport_size({"width": 320, "height": 800})
    assert page.evaluate(STICKING_OUT) == []
