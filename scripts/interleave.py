"""Times commands in turns, and prints each one's median and its ratio to the first's.

Usage: interleave.py TITLE ROUNDS NAME=COMMAND...

Each command reads the file that $INPUT names, or nothing.
"""

import os
import shlex
import statistics
import sys
import time


def seconds(command: list[str]) -> float:
    files = [os.environ.get("INPUT", os.devnull), os.devnull]
    quiet = [(os.POSIX_SPAWN_OPEN, fd, file, os.O_RDWR, 0) for fd, file in enumerate(files)]
    start = time.perf_counter()
    _, status = os.waitpid(os.posix_spawnp(command[0], command, os.environ, file_actions=quiet), 0)
    if status != 0:
        sys.exit(f"failed: {shlex.join(command)}")
    return time.perf_counter() - start


def main() -> None:
    title, rounds, *contenders = sys.argv[1:]
    commands = {name: shlex.split(command) for name, command in (it.split("=", 1) for it in contenders)}
    times: dict[str, list[float]] = {name: [] for name in commands}
    for turn in range(int(rounds)):
        # Nobody always goes first, or always follows the same contender.
        for name in reversed(commands) if turn % 2 else commands:
            times[name].append(seconds(commands[name]))
    base = statistics.median(next(iter(times.values())))
    print(f"{title}, {rounds} rounds")
    for name, taken in times.items():
        median = statistics.median(taken)
        print(f"  {name:<20}{median * 1000:10.2f} ms {median / base:6.2f}x", flush=True)


if __name__ == "__main__":
    main()
