"""Times commands in turns, and prints each one's median, and the median of its ratios to the first in each round.

Usage: interleave.py TITLE ROUNDS NAME=COMMAND...

Each command reads the file that $INPUT names, or nothing. $PREPARE is a shell command that runs before each, untimed.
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
            if prepare := os.environ.get("PREPARE"):
                seconds(["sh", "-c", prepare])
            times[name].append(seconds(commands[name]))
    first = next(iter(times.values()))
    print(f"{title}, {rounds} rounds")
    for name, taken in times.items():
        ratio = statistics.median(own / base for own, base in zip(taken, first, strict=True))
        print(f"  {name:<20}{statistics.median(taken) * 1000:10.2f} ms {ratio:6.2f}x", flush=True)


if __name__ == "__main__":
    main()
