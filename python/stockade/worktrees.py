"""Git worktrees for tasks that run side by side, as a batch's jobs get them."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Protocol

__all__ = ["Worktree"]


class _Client(Protocol):
    def call(self, method: str, **params: Any) -> Any: ...


class Worktree:
    """A clean worktree of `workspace`, on the new branch `stockade/NAME` from its HEAD.

    While it is open, a run in it can move no other branch and has a stash of its own. Closing it commits
    what is left, and brings the branch into the repository. The end of a `with` block closes it.
    Earlier work of the same name is moved aside, and listed in `kept`.
    """

    def __init__(
        self,
        client: _Client,
        workspace: str | os.PathLike[str],
        name: str,
        directory: str | os.PathLike[str] | None = None,
    ) -> None:
        self._client = client
        # The service may have another current directory.
        self._params = {"workspace": os.path.abspath(workspace), "id": name}
        if directory is not None:
            self._params["dir"] = os.path.abspath(directory)
        self.git: dict[str, Any] = {}
        self.kept: list[dict[str, Any]] = []
        self.path = self._call("worktree.open")
        self.is_open = True

    @property
    def branch(self) -> str:
        return str(self.git["branch"])

    def close(self) -> dict[str, Any]:
        """Returns `{branch, base, head, dirty}`. No run may be going on in the worktree."""
        if self.is_open:
            self._call("worktree.close")
            self.is_open = False
        return self.git

    def _call(self, method: str) -> Path:
        answer = self._client.call(method, **self._params)
        self.git = answer["git"]
        self.kept += answer["kept"]
        return Path(answer["path"])

    def __fspath__(self) -> str:
        return str(self.path)

    def __enter__(self) -> Worktree:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
