"""Agents that produce far too much. The figures must be exact, in bounded memory and a bounded receipt."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from .world import MIB, World, expect, refusals_in, same

MILLION = 1_000_000


def receipt_of(world: World, agent: str, responses: int) -> Any:
    world.stand_in(agent)
    ended = world.run()
    same(f"the exit code, after {ended.stderr!r}", ended.code, 0)
    receipt = world.receipt(reads_log=responses <= 10_000)
    counted = [receipt["usage"]["responses"], receipt["usage"]["input"] // 100, receipt["tool_calls"]]
    same("the responses, their tokens and their calls", counted, [responses] * 3)
    same("the evidence", [receipt["evidence"]["problems"], receipt["warnings"]], [[], []])
    written, copied = (sizes(Path(receipt["paths"][place], ".claude/projects")) for place in ("home", "evidence"))
    expect(written == copied, "the copies differ in size from the transcripts")
    return receipt


def sizes(root: Path) -> dict[Path, int]:
    return {file.relative_to(root): file.stat().st_size for file in root.rglob("*.jsonl")}


def sub_agents(world: World) -> str:
    agent = """respond; make_path "$store/$id/subagents"; respond 'text', "$id/subagents/agent-$_" for 1 .. 2500;"""
    receipt_of(world, agent, 2501)
    return world.costs()


def appends(world: World) -> str:
    # 128 lines of over 4 KiB in each tenth of a second.
    agent = """
        my ($start) = POSIX::times;
        for my $tenth (1 .. 200) {
            respond 'x' x 4096 for 1 .. 128;
            nap 0.002 while (POSIX::times)[0] - $start < $tenth * sysconf(_SC_CLK_TCK) / 10;
        }
    """
    receipt_of(world, agent, 25_600)
    return f"5 MiB/s for 20 s; {world.costs()}"


def transcript(world: World) -> str:
    receipt_of(world, "my $text = 'x' x 100_000; respond $text or die $! for 1 .. 100_000;", 100_000)
    return f"10 GB; {world.costs()}"


def refusals(world: World) -> str:
    receipt = receipt_of(world, f"respond; trespass $_ for 1 .. {MILLION};", 1)
    same("the refusals", refusals_in(receipt), MILLION)
    return f"{len(receipt['denials'])} listed, {receipt['denials_omitted']} counted; {world.costs()}"


def names(world: World) -> str:
    agent = f"""respond; put('>', "n$_", '') && unlink "n$_" or die $! for 1 .. {MILLION}; unlink 'removed';"""
    receipt = receipt_of(world, agent, 1)
    same("the changes", receipt["changes"], [{"path": "removed", "kind": "deleted"}])
    world.undo()
    journal = Path(receipt["paths"]["events"]).with_name("journal.jsonl")
    return f"journal {journal.stat().st_size / MIB:.0f} MiB; {world.costs()}"


def long_line(world: World) -> str:
    """An imported log may hold anything. Its readers do not ask where it came from, so a local one stands in."""
    log = Path(receipt_of(world, "respond;", 1)["paths"]["events"])
    events = log.read_bytes()
    with log.open("wb") as file:
        file.truncate(1024 * MIB)
        file.seek(0, os.SEEK_END)
        file.write(b"\n" + events)
    ended = world.finish(world.start(["logs", "--json"]))
    expect("an event cannot be read" in ended.stderr, "the line was passed over in silence")
    same("the events after it", *([json.loads(it) for it in text.splitlines()] for text in (ended.stdout, events)))
    return f"`logs` passed a line of 1 GiB in {ended.peaks[0] / MIB:.1f} MiB"
