"""Runs each chosen task bare and then confined, judges each difference, and prints a table."""

from __future__ import annotations

import argparse
import re
import shlex
import sys
from dataclasses import dataclass, replace
from enum import Enum

from . import git_tasks, javascript_tasks, native_tasks, python_tasks, shell_tasks, world
from .remedies import REMEDIES
from .task import Task
from .world import Outcome

TASKS = [*javascript_tasks.TASKS, *python_tasks.TASKS, *native_tasks.TASKS, *git_tasks.TASKS, *shell_tasks.TASKS]
# These are fast, and need only the programs that the tests use.
QUICK = ("c:", "git:", "gpg:", "shell:", "ssh-agent:", "tmux:", "zsh:", "npm: add in a", "python: shared memory")
FILES_SHOWN = 3


class Verdict(Enum):
    SAME = "same"
    REMEDIED = "remedy given, and it works"
    BAD_REMEDY = "REMEDY GIVEN, AND IT FAILS"
    NO_REMEDY = "REFUSED OR WARNED OF, WITH NO TESTED REMEDY"
    SILENT = "SILENT"
    FAILS_BARE = "FAILS BARE"


@dataclass(frozen=True)
class Result:
    task: Task
    verdict: Verdict
    differences: list[str]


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


def try_remedy(task: Task, told: Outcome, env: dict[str, str]) -> Verdict:
    """Follows the advice that stockade printed, and compares again."""
    remedy = REMEDIES.get(task.name)
    printed = [warning for warning in told.warnings if warning in told.command.stderr]
    advice = re.search(remedy.advice, "\n".join(printed)) if remedy else None
    if not remedy or not advice:
        return Verdict.NO_REMEDY if printed or told.was_refused else Verdict.SILENT
    task = replace(task, before=f"{task.before}\n{remedy.before}")
    bare = world.perform(task, env, options=None)
    confined = world.perform(task, env, shlex.split(advice.groupdict().get("options", "")))
    if bare.has_failed or differences(bare, confined):
        show("with the remedy, bare", bare)
        show("with the remedy, confined", confined)
        return Verdict.BAD_REMEDY
    return Verdict.REMEDIED


def judge(task: Task, env: dict[str, str], is_verbose: bool) -> Result:
    bare = world.perform(task, env, options=None)
    # Two failures would be equal too.
    if bare.has_failed:
        show("bare", bare)
        return Result(task, Verdict.FAILS_BARE, [])
    confined = world.perform(task, env, options=[])
    found = differences(bare, confined)
    if not found:
        return Result(task, Verdict.SAME, [])
    verdict = try_remedy(task, confined, env)
    if is_verbose or verdict != Verdict.REMEDIED:
        show("bare", bare)
        show("confined", confined)
    return Result(task, verdict, found)


def print_table(results: list[Result]) -> None:
    print("| Ecosystem | Tasks | Same as bare | The others |\n|---|---|---|---|")
    for ecosystem in dict.fromkeys(result.task.ecosystem for result in results):
        own = [result for result in results if result.task.ecosystem == ecosystem]
        others = [f"{it.task.title}: {it.verdict.value}" for it in own if it.verdict != Verdict.SAME]
        print(f"| {ecosystem} | {len(own)} | {len(own) - len(others)} | {'; '.join(others)} |")
    verdicts = [result.verdict for result in results]
    same = verdicts.count(Verdict.SAME)
    print(
        f"\n{same} of {len(results)} tasks ({same / len(results):.1%}) give the bare result. Of the others, "
        f"{verdicts.count(Verdict.REMEDIED)} have a remedy that works, and {verdicts.count(Verdict.SILENT)} are silent."
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/compat", description="Compares everyday tasks, bare and confined.")
    parser.add_argument("prefixes", nargs="*", metavar="TASK_PREFIX", help="such as `npm` (default: all tasks)")
    parser.add_argument("-v", "--verbose", action="store_true", help="print the output of remedied tasks too")
    parser.add_argument("--quick", action="store_true", help="only the quick tasks, for which nothing is installed")
    arguments = parser.parse_args()
    offered = [task for task in TASKS if not arguments.quick or task.name.startswith(QUICK)]
    for prefix in arguments.prefixes:
        if not any(task.name.startswith(prefix) for task in offered):
            parser.error(f"no task starts with {prefix}")
    env = world.environment()
    world.prepare()

    results = []
    for task in offered:
        if task.name.startswith(tuple(arguments.prefixes or [""])):
            result = judge(task, env, arguments.verbose)
            detail = f"differs in {'; '.join(result.differences)}: " if result.differences else ""
            print(f"{task.name}: {detail}{result.verdict.value}", file=sys.stderr, flush=True)
            results.append(result)
    print_table(results)
    return int(any(result.verdict not in (Verdict.SAME, Verdict.REMEDIED) for result in results))


if __name__ == "__main__":
    sys.exit(main())
