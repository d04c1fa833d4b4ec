"""The keys, and the loop that asks for each look."""

import asyncio
import os
import signal
import time
from collections.abc import Callable, Coroutine
from contextlib import aclosing, suppress

from msgspec import Struct
from textual.app import App, ComposeResult
from textual.events import Key
from textual.worker import Worker

from gpuyard.cli.top.board import Board
from gpuyard.cli.top.children import Children
from gpuyard.cli.top.drawing import Cell, Line, Pen
from gpuyard.cli.top.pages import HELP, Log, Page, two_columns
from gpuyard.cli.top.terminal import Canvas, LenientDriver
from gpuyard.cli.workload_details import status_rows
from gpuyard.model.statuses import Status
from gpuyard.system.procfs import user_name

_SLOW_LOOK_SECONDS = 3
_LOG_PAUSE_SECONDS = 0.2
_MOST_NOTICE_LINES = 4
_LONGEST_ANSWER = 64
_ALL_ROWS = 1 << 30
_KEYS = "enter details  l logs  s stop  r resize  c cards  / find  ? help  q quit"
_PAGE_KEYS = "up down scroll  home top  end bottom  q back"


class Question(Struct):
    prompt: str
    on_answer: Callable[[str], object]
    is_one_key: bool = False
    typed: str = ""


class Top(App[None], inherit_bindings=False):
    ENABLE_COMMAND_PALETTE = False

    def __init__(
        self, children: Children, pen: Pen, interval_seconds: float, cluster: str | None = None
    ) -> None:
        super().__init__(LenientDriver, ansi_color=True)
        self._children, self._pen, self._interval_seconds = children, pen, interval_seconds
        self._board = Board(pen, cluster)
        self.canvas = Canvas(self._draw)
        self._page: Page | None = None
        self._question: Question | None = None
        # What an action said, until the next key; and why the figures are old, while they are.
        self._notice: Cell | None = None
        self._trouble = ""
        self._look_now = asyncio.Event()

    def compose(self) -> ComposeResult:
        yield self.canvas

    def on_mount(self) -> None:
        if not self.is_headless:
            for number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(number, self.exit, None, 128 + number)
        self.app_resume_signal.subscribe(self, lambda _: self.canvas.refresh())
        self._begin(self._keep_looking)

    def _begin(self, work: Callable[[], Coroutine[None, None, None]], group: str = "") -> None:
        _: Worker[None] = self.run_worker(work, group=group)

    async def on_unmount(self) -> None:
        self.workers.cancel_all()
        await asyncio.gather(*(each.wait() for each in self.workers), return_exceptions=True)
        await self._children.close()

    async def _keep_looking(self) -> None:
        while True:
            self._look_now.clear()
            began, look = time.monotonic(), asyncio.ensure_future(self._children.look())
            try:
                while not (await asyncio.wait([look], timeout=_SLOW_LOOK_SECONDS))[0]:
                    waited = time.monotonic() - began
                    self._trouble = f"no answer from a driver or the ledger for {waited:.0f} s"
                    self.canvas.redraw()
            finally:
                look.cancel()
            if isinstance(answer := look.result(), str):
                self._trouble = answer
            else:
                self._trouble = ""
                self._board.take(answer)
            self.canvas.redraw()
            # A slow driver is left alone for half the time at least.
            took_seconds, seconds = time.monotonic() - began, self._interval_seconds
            with suppress(TimeoutError):
                async with asyncio.timeout(max(seconds - took_seconds, seconds / 2)):
                    await self._look_now.wait()

    def _draw(self, width: int, height: int) -> list[Line]:
        foot = self._foot(width)
        height = max(height - len(foot), 1)
        if self._page:
            body = self._page.draw(self._pen, width, height)
        else:
            body = self._board.draw(width, height)
        return [*body[:height], *([] for _ in range(height - len(body))), *foot]

    def _foot(self, width: int) -> list[Line]:
        pen, lines = self._pen, []
        if self._trouble:
            lines += pen.wrap(f"Not up to date: {self._trouble}", width, "bad")[:_MOST_NOTICE_LINES]
        if question := self._question:
            return lines + pen.wrap(f"{question.prompt} {question.typed}_", width, "strong")
        if self._notice:
            return lines + pen.wrap(self._notice[0], width, self._notice[1])[:_MOST_NOTICE_LINES]
        keys = _PAGE_KEYS if self._page else _KEYS
        if self._board.wanted and not self._page:
            keys = f"esc ends /{self._board.wanted}  {keys}"
        return [*lines, [pen.span(keys, "faint", width)]]

    def on_key(self, event: Key) -> None:
        event.prevent_default()
        key = event.character if event.is_printable and event.character else event.key
        self._notice = None
        rows = max(self.size.height // 2, 1)
        moves = {"up": -1, "k": -1, "down": 1, "j": 1, "pageup": -rows, "pagedown": rows}
        moves |= {"home": -_ALL_ROWS, "g": -_ALL_ROWS, "end": _ALL_ROWS, "G": _ALL_ROWS}
        if key == "ctrl+c":
            self.exit()
        elif key == "ctrl+z":
            self.action_suspend_process()
        elif key == "ctrl+l":
            self.canvas.refresh()
        elif self._question:
            self._type(self._question, key)
        elif key in moves:
            (self._page or self._board).move(moves[key])
        elif self._page:
            if key in ("q", "escape", "enter"):
                self._page = None
                self.workers.cancel_group(self, "log")
        else:
            self._press(key)
        self.canvas.redraw()

    def _type(self, question: Question, key: str) -> None:
        if key == "escape":
            self._question = None
        elif question.is_one_key or key == "enter":
            self._question = None
            question.on_answer(key if question.is_one_key else question.typed.strip())
        elif key == "backspace":
            question.typed = question.typed[:-1]
        elif len(key) == 1:
            question.typed = (question.typed + key)[:_LONGEST_ANSWER]

    def _press(self, key: str) -> None:
        board = self._board
        if key == "q":
            self.exit()
        elif key == "escape":
            board.narrow("")
        elif key == "tab":
            board.next_listing()
        elif key == "/":
            self._question = Question("Show only rows with:", board.narrow)
        elif key == "c":
            self._page = Page("Cards", board.draw_cards)
        elif key in ("?", "h"):
            self._page = Page("Help", lambda width: two_columns(self._pen, HELP, width))
        elif key in ("enter", "l", "s", "r"):
            self._act_on_chosen(key)

    def _act_on_chosen(self, key: str) -> None:
        chosen = self._board.chosen
        if not chosen:
            self._notice = "There is no workload to choose.", "bad"
        elif not (status := chosen.status):
            self._notice = "gpuyard did not start that program, so it cannot act on it.", "bad"
        elif key == "enter":
            self._show_details(status)
        elif why := _why_not(status):
            self._notice = why, "bad"
        elif status.tasks and key != "s":
            self._notice = f"{status.full_name} is an array. Choose one of its tasks.", "bad"
        else:
            {"l": self._show_log, "s": self._ask_to_stop, "r": self._ask_for_size}[key](status)

    def _show_details(self, status: Status) -> None:
        def lines(width: int) -> list[Line]:
            look = self._board.look
            for each in (*look.workloads, *look.arrays, *look.queue) if look else ():
                if (each.owner, each.full_name) == (status.owner, status.full_name):
                    return two_columns(self._pen, status_rows(each), width)
            return self._pen.wrap("It has ended.", width)

        self._page = Page(status.full_name, lines)

    def _show_log(self, status: Status) -> None:
        log, title = Log(), f"Log of {status.full_name}"
        page = self._page = Page(title, lambda width: log.draw(self._pen, width), follows=True)

        async def follow() -> None:
            async with aclosing(self._children.log(status)) as chunks:
                async for chunk in chunks:
                    while not page.is_at_end:  # Or lines would move under the reader.
                        await asyncio.sleep(_LOG_PAUSE_SECONDS)
                    log.add(chunk)
                    self.canvas.redraw()
                    await asyncio.sleep(_LOG_PAUSE_SECONDS)
            page.title = f"{title} (no more will come)"
            self.canvas.redraw()

        self._begin(follow, "log")

    def _ask_to_stop(self, status: Status) -> None:
        def answered(key: str) -> None:
            if key in ("y", "Y"):
                self._carry_out("stop", "Stopping", "Stopped", status)

        self._question = Question(f"Stop {status.full_name}? [y/N]", answered, is_one_key=True)

    def _ask_for_size(self, status: Status) -> None:
        if status.state == "queued":
            self._notice = f"{status.full_name} has not started, so it cannot be resized.", "bad"
            return
        name = status.full_name
        prompts = {
            "--gpu-memory": f"Memory per GPU for {name}, such as 8Gi or 25% (enter keeps it):",
            "--gpu-compute": f"Percent of compute for {name} (enter keeps it):",
        }
        containers = dict.fromkeys(x.container for x in status.grants if x.role != "init")
        if len(containers) > 1:
            prompts = {"--container": f"Which container ({', '.join(containers)}):"} | prompts

        def ask(left: list[str], flags: list[str]) -> None:
            if left:
                self._question = Question(
                    prompts[left[0]],
                    lambda text: ask(left[1:], [*flags, f"{left[0]}={text}"] if text else flags),
                )
            elif flags:
                self._carry_out("resize", "Resizing", "Resized", status, *flags)

        ask(list(prompts), [])

    def _carry_out(self, command: str, doing: str, done: str, status: Status, *flags: str) -> None:
        name, outcome = status.full_name, self._children.act(command, status, *flags)

        async def report() -> None:
            if error := await outcome:
                self._notice = f"Cannot {command} {name}: {error}", "bad"
            else:
                self._notice = f"{done} {name}.", "strong"
            self._look_now.set()
            self.canvas.redraw()

        self._notice = f"{doing} {name}...", "strong"
        self._begin(report)


def _why_not(status: Status) -> str:
    """Say why the caller cannot act on a workload, or return nothing.

    Commands go by name, and the caller may have a workload of the same name.
    """
    if status.command is not None:
        return ""
    if status.backend == "kubernetes":
        return f"{status.full_name} is a pod that only kubectl reaches from here."
    if status.node:
        return f"{status.full_name} is a local job of {status.node}. Run gpuyard there."
    if status.owner != user_name(os.geteuid()):
        return f"{status.full_name} belongs to {status.owner}. Only its owner can do that."
    return f"{status.full_name} has no record in your folder. See: gpuyard doctor"
