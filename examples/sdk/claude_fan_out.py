#!/usr/bin/env python3
"""Gives each task a git worktree and a confined Claude Code, retries one that fails, and merges the results.

Run it at the root of a repository, with `claude-agent-sdk` installed:

    claude_fan_out.py "Fix the typos in README.md" "Add a test for parse()"
"""

import asyncio
import subprocess
import sys
import tempfile
from pathlib import Path

import stockade
from claude_agent_sdk import ClaudeAgentOptions, ClaudeSDKError, ResultMessage, query

CLI = stockade.make_shim("claude", receipt_dir="../receipts")  # With `CLI = None`, the script runs unconfined.


def git(*args: str, cwd: Path = Path()) -> None:
    subprocess.run(["git", *args], cwd=cwd, check=True, stdout=subprocess.DEVNULL)


async def work(task: str, tree: Path) -> str:
    """Returns the session's id."""
    session = None
    for _ in range(2):
        options = ClaudeAgentOptions(cli_path=CLI, cwd=tree, allowed_tools=["Bash", "Edit", "Write"], resume=session)
        try:
            async for message in query(prompt=task, options=options):
                if isinstance(message, ResultMessage):
                    session, failed = message.session_id, message.is_error
        except ClaudeSDKError:
            failed = True
        if session and not failed:
            return session
    raise RuntimeError(f"failed twice: {task}")


async def main(tasks: list[str]) -> None:
    trees = [Path(tempfile.mkdtemp(prefix="task-")) for _ in tasks]
    for tree in trees:
        git("worktree", "add", "--quiet", "-b", tree.name, str(tree))
    sessions = await asyncio.gather(*map(work, tasks, trees))
    for task, tree, session in zip(tasks, trees, sessions):
        git("add", "--all", cwd=tree)
        git("commit", "--allow-empty", "--message", task, cwd=tree)
        git("merge", "--no-edit", tree.name)
        git("worktree", "remove", str(tree))
        if CLI:
            receipt = CLI.receipt(session)
            print(receipt["session"], receipt["ending"]["kind"], f"{len(receipt['denials'])} refused")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:]))
