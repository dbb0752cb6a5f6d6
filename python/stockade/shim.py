"""Shims: executables that stand in for an agent CLI, so that a vendor's SDK runs it confined."""

from __future__ import annotations

import fcntl
import importlib.util
import json
import os
import queue
import subprocess
import tempfile
import threading
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Union

_Path = Union[str, "os.PathLike[str]"]

# The options that are `on` or `off`. Any other that is true or false is a flag, given or left out.
_SWITCHES = {"gateway", "login", "notes", "remember", "repository", "shared_tmp"}
# The policy's keys that the command line has in the singular.
_PLURALS = {"allow_credentials", "allow_hosts", "allow_sockets", "labels", "secrets"}


class Shim(str):
    """A shim's path, as the string that an SDK takes for the CLI's, with the means to find its receipts."""

    receipt_dir: Path
    _program: str
    _env: Mapping[str, str] | None

    def __new__(
        cls, path: _Path, receipt_dir: _Path, program: _Path = "stockade", env: Mapping[str, str] | None = None
    ) -> Shim:
        shim = super().__new__(cls, Path(path).absolute())
        shim.receipt_dir, shim._program, shim._env = Path(receipt_dir).absolute(), os.fspath(program), env
        return shim

    def __getnewargs__(self) -> tuple[str, Path]:  # type: ignore[override]
        """Options that hold a shim get copied and pickled."""
        return str(self), self.receipt_dir

    def receipt(self, session_id: str, timeout: float | None = None) -> dict[str, Any]:
        """The receipt of the latest call with this session id or thread id. See `receipts`."""
        found = self.receipts(session_id, timeout)
        if not found:
            raise _error("session_not_found", f"no receipt in {self.receipt_dir} has the session {session_id}")
        return found[-1]

    def receipts(self, session_id: str | None = None, timeout: float | None = None) -> list[dict[str, Any]]:
        """The receipts of the calls with this session id, or of every call, oldest first.

        An SDK can return before its call's process has ended, so this waits for those that are still running.
        After `timeout` seconds it raises `StockadeError` with the code `session_busy`.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        ended: queue.SimpleQueue[None] = queue.SimpleQueue()
        awaited: set[Path] = set()
        while True:
            # The marks come first, since a run removes its mark only after it has written its receipt.
            running, recovered = self._marks(session_id)
            by_run = {(it["session"], it["run"]): it for it in [*recovered, *self._written()]}
            found = [it for it in by_run.values() if session_id is None or session_id in it["native_session_ids"]]
            if found and session_id is not None:
                # The others are first turns whose CLI chooses the id, and this session has had its first.
                running = {path: known for path, known in running.items() if known}
            if not running:
                return sorted(found, key=lambda it: (it["started_at"], it["run"]))
            for path in running.keys() - awaited:
                awaited.add(path)
                threading.Thread(target=_await_end, args=(path, ended), daemon=True).start()
            try:
                ended.get(timeout=None if deadline is None else max(0.0, deadline - time.monotonic()))
            except queue.Empty:
                raise _error("session_busy", "a call is still running") from None

    def _written(self) -> Iterator[dict[str, Any]]:
        for path in self.receipt_dir.glob("ses_*.json"):
            yield json.loads(path.read_bytes())

    def _marks(self, session_id: str | None) -> tuple[dict[Path, bool], list[dict[str, Any]]]:
        """The live runs that may have this id, each with whether it is known to; and the killed runs' receipts."""
        running, recovered = {}, []
        for path in self.receipt_dir.glob(".ses_*.running"):
            with suppress(FileNotFoundError), path.open("rb") as file:
                mark = json.load(file)
                if session_id is not None and mark["native_session_id"] not in (None, session_id):
                    continue
                if _is_locked(file):
                    running[path] = mark["native_session_id"] is not None
                elif path.exists():
                    recovered.extend(self._recover(mark["session"], mark["run"]))
        return running, recovered

    def _recover(self, session: str, run: int) -> list[dict[str, Any]]:
        """stockade was killed, and makes the run's receipt when it is next asked for it."""
        command = [self._program, "show", session, "--run", str(run), "--json"]
        shown = subprocess.run(command, env=self._env, stdin=subprocess.DEVNULL, capture_output=True)
        receipt = json.loads(shown.stdout) if shown.returncode == 0 else {}
        return [receipt] if "ending" in receipt else []


def _is_locked(file: IO[bytes]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def _await_end(mark: Path, ended: queue.SimpleQueue[None]) -> None:
    try:
        with suppress(FileNotFoundError), mark.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
    finally:
        ended.put(None)


def make_shim(
    harness: _Path,
    path: _Path | None = None,
    *,
    receipt_dir: _Path | None = None,
    command: Sequence[_Path] | None = None,
    program: _Path = "stockade",
    environ: Mapping[str, str] | None = None,
    **options: Any,
) -> Shim:
    """Writes a shim for `harness`, such as "claude" or "codex".

    The `options` are those of `stockade run`, such as `policy="ci"` or `allow_host=["pypi.org"]`. Without a `path`
    or a `receipt_dir`, a new private temporary directory holds it, and stays. `command` starts the CLI. By default it
    is the one that `claude_agent_sdk` would use, or else the one on PATH. `environ` is stockade's environment.
    """
    from . import StockadeWarning

    if isinstance(command, (str, os.PathLike)):
        raise TypeError("the command is a list: the program, then its arguments")
    flags = [word for name, value in options.items() for word in _flags(name, value)]
    if path is None or receipt_dir is None:
        own = Path(tempfile.mkdtemp(prefix="stockade-shim-"))
        path = own / f"confined-{Path(harness).stem}" if path is None else path
        receipt_dir = own / "receipts" if receipt_dir is None else receipt_dir
    shim = Shim(path, receipt_dir, program, environ)
    words = [program, "shim", harness, f"--output={shim}", f"--receipt-dir={shim.receipt_dir}", *flags]
    words += ["--", *(_bundled_cli(harness) if command is None else command)]
    made = subprocess.run(words, env=environ, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    for line in made.stderr.splitlines():
        if line.startswith("stockade: warning: "):
            warnings.warn(line.removeprefix("stockade: warning: "), StockadeWarning, stacklevel=2)
    if made.returncode != 0:
        code, _, message = made.stderr.rpartition("stockade: ")[2].strip().partition(": ")
        raise _error(code, message)
    return shim


def _flags(name: str, value: Any) -> list[str]:
    flag = "--" + (name[:-1] if name in _PLURALS else name).replace("_", "-")
    if value is None:
        return []
    if isinstance(value, bool):
        return [f"{flag}={'on' if value else 'off'}"] if name in _SWITCHES else [flag] * value
    if isinstance(value, Mapping):
        return [f"{flag}={key}" if item is None else f"{flag}={key}={item}" for key, item in value.items()]
    return [f"{flag}={item}" for item in (value if isinstance(value, (list, tuple, set)) else [value])]


def _bundled_cli(harness: _Path) -> list[Path]:
    """Claude Code's SDK ships the CLI that it was made for, and prefers it to the one on PATH."""
    spec = importlib.util.find_spec("claude_agent_sdk") if harness == "claude" else None
    packages = spec.submodule_search_locations if spec else None
    return [cli for package in packages or [] if (cli := Path(package, "_bundled", "claude")).is_file()][:1]


def _error(code: str, message: str) -> Exception:
    # The package imports this module before it has defined the class.
    from . import StockadeError

    return StockadeError(code, message)
