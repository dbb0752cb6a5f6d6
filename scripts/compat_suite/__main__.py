"""Runs each chosen task bare and then confined, and prints a table of the differences."""

from __future__ import annotations

import argparse
import sys

from . import git_tasks, javascript_tasks, native_tasks, python_tasks, shell_tasks, world
from .world import Outcome

TASKS = [*javascript_tasks.TASKS, *python_tasks.TASKS, *native_tasks.TASKS, *git_tasks.TASKS, *shell_tasks.TASKS]
FILES_SHOWN = 3


def differences(bare: Outcome, confined: Outcome) -> list[str]:
    found = []
    if confined.command.code != bare.command.code:
        found.append(f"exit {confined.command.code}")
    elif confined.command.stdout != bare.command.stdout:
        found.append("output")
    names = sorted({name for name, _ in bare.files.items() ^ confined.files.items()})
    if names:
        found.append(f"files ({', '.join(names[:FILES_SHOWN])}{', ...' if names[FILES_SHOWN:] else ''})")
    if (confined.next_command.code, confined.next_command.stdout) != (bare.next_command.code, bare.next_command.stdout):
        found.append("the user's next command")
    return found


def show(label: str, outcome: Outcome) -> None:
    for step, ran in ("command", outcome.command), ("next command", outcome.next_command):
        if ran.code or ran.stdout or ran.stderr:
            print(f"--- {label} {step}, exit {ran.code}\n{ran.stdout}{ran.stderr}", file=sys.stderr, flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/compat", description="Compares everyday tasks, bare and confined.")
    parser.add_argument("prefixes", nargs="*", metavar="TASK_PREFIX", help="such as `npm` (default: all tasks)")
    parser.add_argument("-v", "--verbose", action="store_true", help="print the output of each task that differs")
    arguments = parser.parse_args()
    for prefix in arguments.prefixes:
        if not any(task.name.startswith(prefix) for task in TASKS):
            parser.error(f"no task starts with {prefix}")
    tasks = [task for task in TASKS if task.name.startswith(tuple(arguments.prefixes or [""]))]
    env = world.environment()
    world.prepare()

    same = unannounced = broken = 0
    print("| Task | Result | What differs | stockade said so |\n|---|---|---|---|", flush=True)
    for task in tasks:
        bare = world.perform(task, env, is_confined=False)
        # Two failures would be equal too.
        if bare.command.code or bare.next_command.code:
            broken += 1
            print(f"| {task.name} | fails bare | | |", flush=True)
            show("bare", bare)
            continue
        confined = world.perform(task, env, is_confined=True)
        found = differences(bare, confined)
        if not found:
            same += 1
            print(f"| {task.name} | same | | |", flush=True)
            continue
        unannounced += not confined.was_told
        print(f"| {task.name} | differs | {'; '.join(found)} | {'yes' if confined.was_told else 'no'} |", flush=True)
        if arguments.verbose:
            show("bare", bare)
            show("confined", confined)
    print(
        f"\n{same} of {len(tasks)} tasks give the bare result. {len(tasks) - same - broken} differ, "
        f"{unannounced} of them with no refusal or warning. {broken} fail bare."
    )
    return int(same != len(tasks))


if __name__ == "__main__":
    sys.exit(main())
