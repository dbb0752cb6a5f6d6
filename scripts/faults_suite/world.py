"""A throwaway HOME, workspace and state directory, a stand-in CLI, and the checks that every run must pass."""

from __future__ import annotations

import json
import os
import random
import shutil
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import processes

MIB = 1 << 20
MAX_MEMORY = 128 * MIB
MAX_RECEIPT = 2 * MIB
RUN = ("run", "-q", "--", "claude", "-p")

# The start of the stand-in, which is in Perl. Each response has 100 input tokens and one tool call.
PRELUDE = r"""#!/usr/bin/perl
use File::Path 'make_path';
use POSIX;
$| = 1;
my ($id) = "@ARGV" =~ /--session-id (\S+)/;
my ($store, $responses) = ("$ENV{HOME}/.claude/projects/p", 0);
sub put { my $file; open($file, $_[0], $_[1]) && syswrite($file, $_[2]) == length $_[2] }
sub nap { select undef, undef, undef, $_[0] }
sub respond {
    my ($text, $name, $n) = ($_[0] // 'text', $_[1] // $id, ++$responses);
    -d $store or make_path $store, {error => \my $ignored};
    put '>>', "$store/$name.jsonl", qq({"type":"assistant","message":{"id":"m$n","model":"m","stop_reason":"end_turn",)
        . qq("content":[{"type":"text","text":"$text"},{"type":"server_tool_use","id":"t$n","name":"Bash","input":{}}],)
        . qq("usage":{"input_tokens":100,"output_tokens":10}}}\n);
}
sub trespass { put '>', "../outside/$_[0]", 'escaped' }
"""


class Broken(Exception):
    """A promise did not hold."""


def expect(holds: object, what: str) -> None:
    if not holds:
        raise Broken(what)


def same(what: str, found: object, expected: object) -> None:
    expect(found == expected, f"{what}: {found!r}, not {expected!r}")


def contents(root: Path) -> dict[str, tuple[int, bytes]]:
    return {
        str(path.relative_to(root)): (path.stat().st_mode, path.read_bytes() if path.is_file() else b"")
        for path in root.rglob("*")
    }


def refusals_in(receipt: Any) -> int:
    return int(sum(denial["count"] for denial in receipt["denials"]) + receipt["denials_omitted"])


def warns(receipt: Any, words: str) -> bool:
    return any(words in warning for warning in receipt["warnings"])


def read_until(run: subprocess.Popen[str], wanted: str) -> str:
    """Unbuffered, so that the rest is left for `communicate`."""
    text = b""
    while wanted.encode() not in text:
        more = os.read(run.stdout.fileno(), 4096) if run.stdout else b""
        expect(more, f"the agent never said {wanted!r}")
        text += more
    return text.decode()


@dataclass
class Ended:
    code: int
    stdout: str
    stderr: str
    peaks: list[int]


class World:
    def __init__(self, root: Path, chance: random.Random) -> None:
        self.root, self.chance = root, chance
        self.workspace, self.state = root / "ws", root / "state"
        for name in "ws", "state", "home", "bin", "outside", "tmp":
            (root / name).mkdir()
        places = {"HOME": "home", "STOCKADE_HOME": "state", "TMPDIR": "tmp"}
        self.env = {name: str(root / place) for name, place in places.items()} | {"PATH": f"{root}/bin:/usr/bin:/bin"}
        # The most that the supervisor, the keeper and a receipt have taken.
        self.peaks, self.receipt_size = [0, 0], 0
        self.reset()

    def reset(self) -> None:
        for path in [*self.workspace.iterdir(), *self.state.iterdir()]:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        for name in "edited", "removed", "moved":
            (self.workspace / name).write_text(f"{name}\n" * 1000)
        self.original = contents(self.workspace)

    def stand_in(self, body: str) -> None:
        (self.root / "bin/claude").write_text(PRELUDE + body)
        (self.root / "bin/claude").chmod(0o755)

    def start(self, arguments: Sequence[str] = RUN, through: Sequence[str] = ()) -> subprocess.Popen[str]:
        with (self.root / "stderr").open("w") as stderr:
            return subprocess.Popen(
                [*through, os.environ["STOCKADE"], *arguments],
                cwd=self.workspace,
                env=self.env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                text=True,
                start_new_session=True,
            )

    def finish(self, process: subprocess.Popen[str]) -> Ended:
        """Waits for a command, sampling the kernel's high-water marks of its memory and its keeper's."""
        peaks, keeper = [0, 0], list[int]()
        stdout: str | None = None
        while stdout is None:
            keeper = keeper or processes.children(process.pid)[:1]
            for at, pid in enumerate([process.pid, *keeper]):
                peaks[at] = max(peaks[at], processes.status(pid, "VmHWM") << 10)
            try:
                stdout = process.communicate(timeout=0.01)[0]
            except subprocess.TimeoutExpired:
                continue
        expect(max(peaks) <= MAX_MEMORY, f"{process.args!r} took {max(peaks) // MIB} MiB")
        expect(processes.all_end(10), "a process outlived the run")
        return Ended(process.returncode, stdout, (self.root / "stderr").read_text(), peaks)

    def finish_run(self, process: subprocess.Popen[str]) -> Ended:
        ended = self.finish(process)
        self.peaks = [max(both) for both in zip(self.peaks, ended.peaks)]
        return ended

    def run(self, through: Sequence[str] = ()) -> Ended:
        return self.finish_run(self.start(through=through))

    def ask(self, *arguments: str) -> str:
        ended = self.finish(self.start(arguments))
        expect(ended.code == 0, f"`{' '.join(arguments)}` exited {ended.code}: {ended.stderr}{ended.stdout[:500]}")
        return ended.stdout

    def sessions(self) -> list[str]:
        rows = json.loads(self.ask("list", "--json"))
        expect(not any(row["error"] or row["running"] for row in rows), f"a session is not readable: {rows}")
        return [row["session"] for row in rows]

    def receipt(self, reads_log: bool = True) -> Any:
        """The only session's, once every command has read it and its events have added up to it."""
        sessions = self.sessions()
        same("the number of sessions", len(sessions), 1)
        same("what was written outside", contents(self.root / "outside"), {})
        text = self.ask("show", "--json", *sessions)
        receipt, self.receipt_size = json.loads(text), max(self.receipt_size, len(text))
        expect(len(text) <= MAX_RECEIPT, f"the receipt takes {len(text)} bytes")
        for command in "show", "verify", *(["logs"] if reads_log else []):
            self.ask(command, *sessions)
        if not warns(receipt, "the event log is incomplete"):
            check_events(receipt)
        return receipt

    def await_events(self, kind: str, count: int) -> None:
        """Waits until a live run has logged this many. The scenario's time limit bounds it."""
        while sum(log.read_text().count(f'"{kind}"') for log in self.state.glob("*/*/runs/1/events.jsonl")) < count:
            time.sleep(0.02)

    def undo(self) -> None:
        for command in "diff", "undo", "verify":
            self.ask(command, *self.sessions())
        expect(contents(self.workspace) == self.original, "undo did not restore the workspace")

    def costs(self) -> str:
        supervisor, keeper = (f"{peak / MIB:.1f} MiB" for peak in self.peaks)
        return f"supervisor {supervisor}, keeper {keeper}, receipt {self.receipt_size / 1024:.0f} KiB"


def check_events(receipt: Any) -> None:
    tokens = calls = refusals = endings = 0
    with open(receipt["paths"]["events"], "rb") as log:
        for line in log:
            try:
                event = json.loads(line)
            except ValueError:
                # A kill or a full disk may tear a line. The sums show whether it was written again.
                continue
            tokens += event.get("usage", {}).get("input", 0)
            refusals += event.get("denial", {}).get("count", 0)
            calls += event["type"] == "tool_call"
            endings += event["type"] == "run_ended"
    listed = sum(denial["count"] for denial in receipt["denials"] or [])
    stated = [receipt["usage"]["input"] or 0, receipt["tool_calls"] or 0, listed, 1]
    same("the events' tokens, calls, refusals and endings", [tokens, calls, refusals, endings], stated)
