#!/usr/bin/env python3
"""Gives one task to Claude Code and to Codex at once, and compares their receipts.

    pip install .    # in stockade's repository
    examples/compare.py "make the tests pass" [PROJECT]

Each agent works in a copy of PROJECT, or in an empty directory. The copies are kept.
"""

from __future__ import annotations

import argparse
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import stockade

AGENTS = {"claude": ["claude", "-p"], "codex": ["codex", "exec"]}


def describe(receipt: dict[str, Any]) -> dict[str, object]:
    counts = [receipt["usage"][kind] for kind in ("input", "cache_read", "cache_write", "output")]
    return {
        "ending": receipt["ending"]["kind"],
        "models": ", ".join(model["name"] for model in receipt["models"]),
        "tokens": "unknown" if None in counts else f"{sum(counts)} ({receipt['usage']['accuracy']})",
        "tool calls": receipt["tool_calls"],
        "changed": ", ".join(change["path"] for change in receipt["changes"]),
        "refused": len(receipt["denials"]),
        "workspace": receipt["workspace"],
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task")
    parser.add_argument("project", nargs="?", type=Path)
    args = parser.parse_args()
    root = Path(tempfile.mkdtemp(prefix="compare-"))
    with stockade.serve() as client:
        sessions = {name: client.create_session() for name in AGENTS}
        for name, session in sessions.items():
            (root / name).mkdir()
            if args.project:
                shutil.copytree(args.project, root / name, symlinks=True, dirs_exist_ok=True)
            session.bind({"execution_root": root / name, "allowed_prefixes": ["."]})
            session.start([*AGENTS[name], args.task], unattended=True, timeout="30m")
        columns = {name: describe(session.wait()) for name, session in sessions.items()}
    rows: dict[str, list[object]] = {"": list(columns)}
    rows.update({row: [column[row] for column in columns.values()] for row in columns["claude"]})
    for label, cells in rows.items():
        print(f"{label:<12}" + "".join(f"{cell!s:<38}  " for cell in cells).rstrip())
    return 0 if all(column["ending"] == "completed" for column in columns.values()) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except stockade.StockadeError as error:
        sys.exit(f"compare: {error}")
