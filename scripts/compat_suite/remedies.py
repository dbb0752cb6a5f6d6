"""What a user does about each task that cannot give the bare result, as stockade words it."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Remedy:
    """It counts only if stockade gives it, and if the task gives the bare result once it is followed."""

    # A regular expression for stockade's words. Its group `options`, if it has one, is added to the command line.
    advice: str
    # What the user runs first, for the bare run too.
    before: str = ""


GRANT = r"[Aa]dd `(?P<options>-w [^`]+)`"

REMEDIES = {
    "npm: add in a subdirectory": Remedy(GRANT),
    "poetry: install and run": Remedy("Run `poetry install` first", before="poetry install"),
    "poetry: add a package": Remedy(GRANT),
    "bundler: install": Remedy(
        "`bundle config set --local path vendor/bundle`", before="bundle config set --local path vendor/bundle"
    ),
}
