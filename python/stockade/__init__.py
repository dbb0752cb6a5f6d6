"""A client for `stockade serve`. Results are the service's JSON, as dicts and lists."""

from __future__ import annotations

import fcntl
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import warnings
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext, redirect_stderr
from pathlib import Path
from typing import Any, Union

from .shim import Shim, make_shim

__all__ = ["Client", "Session", "Shim", "StockadeError", "StockadeWarning", "WaitTimeout", "make_shim", "serve"]

_Path = Union[str, "os.PathLike[str]"]


class StockadeError(Exception):
    """A call was refused or failed. `code` is one of stockade's error codes."""

    def __init__(self, code: str, message: str = "") -> None:
        super().__init__(f"{code}: {message}" if message else code)
        self.code = code


class WaitTimeout(StockadeError, TimeoutError):
    """The run was still going on when the time to wait was over. It has not been ended."""


class StockadeWarning(UserWarning):
    """What stockade warned of, in a contract, a launch or a receipt."""


def _warn(text: str) -> None:
    """Blames the line that called into this package."""
    level, frame = 1, sys._getframe()
    while frame.f_globals.get("__package__") == __package__ and frame.f_back:
        level, frame = level + 1, frame.f_back
    # Text that is left waiting for a closed standard error would make Python exit with 120.
    with nullcontext() if _can_write(2) else redirect_stderr(None):
        warnings.warn(text, StockadeWarning, stacklevel=level)


def _can_write(descriptor: int) -> bool:
    try:
        return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
    except OSError:
        return False


def _operator_token(env: Mapping[str, str]) -> str:
    states = env.get("XDG_STATE_HOME") or Path(env.get("HOME") or Path.home(), ".local/state")
    return Path(env.get("STOCKADE_HOME") or Path(states, "stockade"), "operator.token").read_text().strip()


class Client:
    """Each call has a connection of its own, so threads may share a client.

    The token defaults to the operator's, from the state directory.
    """

    def __init__(self, socket_path: _Path, token: str | None = None) -> None:
        self._path = os.fspath(socket_path)
        self._token = _operator_token(os.environ) if token is None else token
        self._warned: set[tuple[str, int, str]] = set()

    def _exchange(self, method: str, params: Mapping[str, Any]) -> Generator[Any, None, None]:
        """Yields the result, and then each notification."""
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": {**params, "token": self._token}}
        line = json.dumps(request, allow_nan=False, default=os.fspath) + "\n"
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as lines:
            connection.connect(self._path)
            connection.sendall(line.encode())
            for message in map(json.loads, lines):
                if "error" in message:
                    error = message["error"]
                    raise StockadeError(error["message"], error.get("data", {}).get("message", ""))
                yield message.get("result", message)
        raise ConnectionError("the service closed the connection")

    def call(self, method: str, **params: Any) -> Any:
        """Calls any method of the service. Each warning in the result becomes a `StockadeWarning`."""
        with closing(self._exchange(method, params)) as messages:
            result = next(messages)
        if isinstance(result, dict):
            self._pass_on_warnings(result.get("receipt") or result, params.get("id"))
        return result

    def _pass_on_warnings(self, result: Mapping[str, Any], worktree: str | None) -> None:
        for text in result.get("warnings", ()):
            # A receipt repeats the warnings of its launch.
            if "run" in result:
                key = (result["session"], result["run"], text)
                if key in self._warned:
                    continue
                self._warned.add(key)
            _warn(f"{worktree}: {text}" if worktree else text)

    def create_session(self) -> Session:
        created = self.call("session.create")
        return Session(self, created["session"], created["token"])

    def session(self, session_id: str) -> Session:
        return Session(self, session_id)


class Session:
    """One session. `token` is known only to the object that created or forked it."""

    def __init__(self, client: Client, session_id: str, token: str | None = None) -> None:
        self._client = client
        self.id = session_id
        self.token = token

    @classmethod
    def current(cls) -> Session:
        """The session of the run that this program is in."""
        return cls(Client(os.environ["STOCKADE_SOCKET"], os.environ["STOCKADE_TOKEN"]), os.environ["STOCKADE_SESSION"])

    def call(self, method: str, **params: Any) -> Any:
        """Calls any method on this session."""
        return self._client.call(method, session=self.id, **params)

    def bind(self, contract: Mapping[str, Any], ttl_seconds: float | None = None) -> None:
        self.call("contract.bind", contract=dict(contract), ttl_seconds=ttl_seconds)

    def start(self, command: Sequence[_Path], **options: Any) -> int:
        """Starts a run under the bound contract, and returns its number."""
        if isinstance(command, str):
            raise TypeError("the command is a list: the program, then its arguments")
        return int(self.call("run.start", command=list(command), **options)["run"])

    def wait(self, run: int | None = None, timeout: float | None = None) -> dict[str, Any]:
        """Returns a run's receipt, by default the latest run's. After `timeout` seconds it raises `WaitTimeout`."""
        try:
            return dict(self.call("run.wait", run=run, timeout_seconds=timeout))
        except StockadeError as error:
            if timeout is not None and error.code == "session_busy":
                raise WaitTimeout(error.code, f"the run is still going on after {timeout} s") from None
            raise

    def cancel(self, run: int | None = None) -> dict[str, Any]:
        return dict(self.call("run.cancel", run=run))

    def steps(self, run: int | None = None) -> list[dict[str, Any]]:
        """Each round of tool calls, with what it changed and was refused."""
        return list(self.call("run.steps", run=run))

    def diff(
        self,
        run: int | None = None,
        *,
        step: int | None = None,
        paths: Sequence[_Path] | None = None,
        unredacted: bool = False,
    ) -> dict[str, Any]:
        """What a run changed, or one step of it. The run may still be going on."""
        return dict(self.call("run.diff", run=run, step=step, paths=paths, unredacted=unredacted))

    def undo(
        self,
        run: int | None = None,
        *,
        from_step: int | None = None,
        last_turn: bool = False,
        paths: Sequence[_Path] | None = None,
        **options: bool,
    ) -> dict[str, Any]:
        """Takes a run's changes back. The options are `force`, `skip_conflicts` and `dry_run`."""
        return dict(self.call("run.undo", run=run, from_step=from_step, last_turn=last_turn, paths=paths, **options))

    def redo(self, **options: bool) -> dict[str, Any]:
        """Takes the latest undo back. It has the options of `undo`."""
        return dict(self.call("run.redo", **options))

    def allow(self, *, save: bool = False, **rules: Sequence[_Path | int]) -> dict[str, Any]:
        """Widens the live run. The rules are lists: `host`, `local`, `write`, `read` and `push`."""
        return dict(self.call("run.allow", save=save, **rules))

    def events(self, position: int = 0, *, run: int | None = None, follow: bool = False) -> Iterator[dict[str, Any]]:
        """Yields `{session, run, position, event}` for a run's events as they happen, and ends with the run.

        The run is by default the latest, or the first if none has started. With `follow`, the events are those of
        all runs, later ones included, and there is no end.
        """
        if follow and run is not None:
            raise TypeError("give `run` or `follow`, and not both")
        if run is None and not follow:
            run = max(1, self.call("session.get")["runs"])
        return self._events({"session": self.id, "position": position, "run": run})

    def _events(self, params: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        with closing(self._client._exchange("events.subscribe", params)) as messages:
            next(messages)
            for message in messages:
                if message["method"] != "events.closed":
                    yield message["params"]
                elif message["params"]["reason"] == "run_ended":
                    return
                else:
                    raise StockadeError(message["params"]["reason"])

    def get(self, namespace: str, key: str, default: Any = None) -> Any:
        entry = self.call("context.get", namespace=namespace, key=key)
        return default if entry is None else entry["value"]

    def set(self, namespace: str, key: str, value: Any) -> None:
        self.call("context.set", namespace=namespace, key=key, value=value)

    def fork(self) -> Session:
        forked = self.call("session.fork")
        return Session(self._client, forked["session"], forked["token"])

    def remove(self) -> None:
        self.call("session.remove")


def _bundled_program() -> Path | None:
    """The binary that was installed from the same wheel as this module, if there was one."""
    # Imported here, since it takes longer to load than all the rest.
    from importlib.metadata import distributions

    site = Path(__file__).parents[1]
    # `pip install --target` puts it here, and records another place.
    in_target = site / "bin/stockade"
    for distribution in distributions(name="stockade", path=[str(site)]):
        if in_target.is_file():
            return in_target
        for file in distribution.files or ():
            if file.name == "stockade" and file.parent.name == "bin":
                return site / file
    return None


@contextmanager
def serve(program: _Path | None = None, env: Mapping[str, str] | None = None) -> Iterator[Client]:
    """Runs a service for the length of a `with` block. Runs that are still going then are ended.

    The program defaults to the binary that came with this client, or else to the `stockade` on PATH.
    """
    if program is None:
        program = _bundled_program() or "stockade"
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "socket")
        command = [os.fspath(program), "serve", "--socket", str(path)]
        # The service would go on ignoring SIGTERM if this program does, and that is how it is ended.
        restore = _restore_sigterm if signal.getsignal(signal.SIGTERM) == signal.SIG_IGN else None
        with subprocess.Popen(
            command, env=env, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, errors="replace", preexec_fn=restore
        ) as service:
            messages = service.stderr or ()
            # The diagnostic log goes there too, and a full pipe would hold the service up.
            drain = threading.Thread(target=deque, args=(messages, 0), daemon=True)
            try:
                _await_listening(messages)
                drain.start()
                yield Client(path, _operator_token(os.environ if env is None else env))
            finally:
                service.terminate()
                if drain.is_alive():
                    drain.join()


def _restore_sigterm() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _await_listening(messages: Iterable[str]) -> None:
    earlier = []
    for line in messages:
        if line.startswith("stockade: listening on "):
            return
        earlier.append(line)
    raise StockadeError("launch_failed", "".join(earlier).strip())
