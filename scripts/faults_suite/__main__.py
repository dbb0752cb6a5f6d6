"""Runs each chosen scenario in a process of its own, with a time limit, and prints what it found."""

from __future__ import annotations

import argparse
import multiprocessing
import random
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from . import kills, processes, shortages, volumes
from .world import Broken, World

# Each with the seconds that it may take.
SCENARIOS: dict[str, tuple[Callable[[World], str], int]] = {
    "kills": (kills.kills, 600),
    "state-disk": (shortages.state_disk, 180),
    "workspace-disk": (shortages.workspace_disk, 60),
    "descriptors": (shortages.descriptors, 180),
    "keeper-descriptors": (shortages.keeper_descriptors, 60),
    "inotify": (shortages.inotify, 60),
    "sub-agents": (volumes.sub_agents, 120),
    "appends": (volumes.appends, 120),
    "long-line": (volumes.long_line, 120),
    "refusals": (volumes.refusals, 600),
    "names": (volumes.names, 900),
    "transcript": (volumes.transcript, 1200),
}


def give_up(number: int, _frame: object) -> None:
    raise TimeoutError("it ran out of time" if number == signal.SIGALRM else "it was interrupted")


def perform(name: str, seed: int) -> None:
    scenario, seconds = SCENARIOS[name]
    processes.adopt_orphans()
    for number in signal.SIGALRM, signal.SIGTERM:
        signal.signal(number, give_up)
    signal.alarm(seconds)
    start = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="f") as root:
        try:
            found = scenario(World(Path(root).resolve(), random.Random(seed)))
        except (Broken, TimeoutError) as broken:
            sys.exit(f"FAILED {name} (seed {seed}): {broken}")
        finally:
            signal.alarm(0)
            processes.end_descendants()
    print(f"ok {name} ({time.monotonic() - start:.0f} s): {found}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/faults", description="Runs the scenarios of docs/faults.md.")
    parser.add_argument("names", nargs="*", metavar="SCENARIO", help=f"{', '.join(SCENARIOS)} (default: all)")
    parser.add_argument("--seed", type=int, default=1, help="chooses the kills' victims and moments (default: 1)")
    arguments = parser.parse_args()
    for name in set(arguments.names) - set(SCENARIOS):
        parser.error(f"there is no scenario {name}")
    has_failed = False
    for name in arguments.names or SCENARIOS:
        child = multiprocessing.get_context("fork").Process(target=perform, args=(name, arguments.seed))
        child.start()
        child.join()
        has_failed |= child.exitcode != 0
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
