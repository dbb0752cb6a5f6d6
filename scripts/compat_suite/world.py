"""Performs a task in a new HOME, and notes all that could differ.

It runs in namespaces of its own, so its mounts and its network are seen by nothing else.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from . import home, packages, registries
from .task import Task

ROOT = Path("/mnt")
HOME, REMOTES = ROOT / "dev", ROOT / "remotes"
PROJECT = HOME / "code/project"
GIT_PORT = 9418
SECONDS = 300
# These hold times and the cache's path, so only whether they exist is compared.
GENERATED = {
    *(".git", ".gradle", ".pnp.cjs", ".pytest_cache", ".venv", ".yarn", "__pycache__"),
    *("build", "conda-env", "node_modules", "target", "vendor"),
}


@dataclass(frozen=True)
class Ran:
    code: int
    stdout: str
    stderr: str


@dataclass(frozen=True)
class Outcome:
    command: Ran
    files: dict[str, str]
    next_command: Ran
    # What the receipt says.
    warnings: list[str]
    was_refused: bool

    @property
    def has_failed(self) -> bool:
        return self.command.code != 0 or self.next_command.code != 0


def prepare() -> None:
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    for place in ROOT, "/tmp", "/dev/shm":
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", place], check=True)
    # Java and ssh take the home directory from here.
    (ROOT / "passwd").write_text(f"root:x:0:0::{HOME}:/bin/bash\n")
    subprocess.run(["mount", "--bind", ROOT / "passwd", "/etc/passwd"], check=True)
    registries.start(ROOT / "registries")
    REMOTES.mkdir()
    daemon = ["git", "daemon", "--listen=127.0.0.1", "--export-all", "--enable=receive-pack", f"--base-path={REMOTES}"]
    subprocess.Popen(daemon, env={"PATH": os.environ["PATH"]}, stderr=subprocess.DEVNULL)


def environment() -> dict[str, str]:
    tools = Path(os.environ["COMPAT_TOOLS"])
    own = [Path(found).parent for name in ("cargo", "node", "git") if (found := shutil.which(name))]
    search = [tools / "node/node_modules/.bin", *own, "/usr/bin", "/bin", tools / "python/bin", tools / "conda/bin"]
    return {
        "HOME": str(HOME),
        "USER": "root",
        "SHELL": "/bin/bash",
        "LANG": "C.UTF-8",
        "TERM": "xterm",
        "PATH": ":".join(map(str, search)),
        "RUSTUP_HOME": os.environ.get("RUSTUP_HOME", str(Path.home() / ".rustup")),
    }


def run(words: list[str], cwd: Path, env: dict[str, str]) -> Ran:
    # Files, since a daemon that a task leaves behind would hold a pipe open.
    with tempfile.TemporaryFile("w+", dir=ROOT) as stdout, tempfile.TemporaryFile("w+", dir=ROOT) as stderr:
        child = subprocess.Popen(
            words, cwd=cwd, env=env, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, start_new_session=True
        )
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(SECONDS)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        code = child.wait()
        stdout.seek(0)
        stderr.seek(0)
        return Ran(code, stdout.read(), stderr.read())


def shell(script: str) -> list[str]:
    return ["bash", "-e", "-o", "pipefail", "-c", script]


def clear() -> None:
    shutil.rmtree(HOME, ignore_errors=True)
    for place in REMOTES, Path("/tmp"), Path("/dev/shm"):
        for entry in place.iterdir():
            shutil.rmtree(entry) if entry.is_dir() and not entry.is_symlink() else entry.unlink()


def files_left() -> dict[str, str]:
    found = {}
    for directory, inner, names in os.walk(PROJECT):
        for path in (Path(directory, name) for name in [*inner, *names]):
            is_compared = path.is_file() and path.name not in GENERATED
            found[str(path.relative_to(PROJECT))] = hashlib.sha256(path.read_bytes()).hexdigest() if is_compared else ""
        inner[:] = [name for name in inner if name not in GENERATED]
    return found


def set_up(task: Task, env: dict[str, str]) -> None:
    clear()
    packages.write(HOME, {**home.SETTINGS, **task.home})
    packages.write(PROJECT, {"README.md": "A project.\n", **task.files})
    script = "git init -q; git add -A; git commit -qm first\n"
    if task.has_remote:
        script += f"git clone -q --bare . {REMOTES}/project; git remote add origin git://127.0.0.1/project\n"
        script += "git push -qu origin main\n"
    prepared = run(shell(script + task.before), PROJECT, env)
    if prepared.code != 0:
        sys.exit(f"{task.name} cannot be set up:\n{prepared.stdout}{prepared.stderr}")


def perform(task: Task, env: dict[str, str], options: list[str] | None) -> Outcome:
    """`options` are stockade's. With `None`, the task runs bare."""
    env = env | task.env
    set_up(task, env)
    words, receipt = shell(task.command), ROOT / "receipt.json"
    receipt.write_text("")
    if options is not None:
        # A real remote is another host, which needs no flag.
        stand_in = ["--allow-local", str(GIT_PORT)] if task.has_remote else []
        words = [os.environ["STOCKADE"], "run", "--receipt", str(receipt), *stand_in, *options, "--", *words]
    command = run(words, PROJECT / task.start, env)
    stated = json.loads(receipt.read_text() or "{}")
    was_refused = bool(stated.get("denials") or stated.get("error"))
    files = files_left()
    next_command = run(shell(task.after), PROJECT / task.start, env)
    return Outcome(command, files, next_command, stated.get("warnings", []), was_refused)
