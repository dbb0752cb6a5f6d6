"""What a task is."""

from __future__ import annotations

from dataclasses import dataclass, field

from .packages import Files


@dataclass(frozen=True)
class Task:
    """Each script runs in `bash -e`. Standard output is compared, and standard error is not."""

    name: str
    # What the agent runs.
    command: str
    # The project's first commit.
    files: Files = field(default_factory=dict)
    # What the user ran before, and runs next, always bare.
    before: str = ""
    after: str = ""
    # Files in HOME and variables, besides the usual ones.
    home: Files = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    # Where in the project the agent is started.
    start: str = "."
    # Whether the project has an `origin`.
    has_remote: bool = False

    @property
    def ecosystem(self) -> str:
        return self.name.partition(": ")[0]

    @property
    def title(self) -> str:
        return self.name.partition(": ")[2]
