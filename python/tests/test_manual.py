"""The manual is true: the tour of docs/start.md goes as printed, and every link leads somewhere."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest

PROJECT = Path(__file__).resolve().parents[2]
DOCS = PROJECT / "docs"
PAGES = sorted([*PROJECT.glob("*.md"), *DOCS.rglob("*.md")])
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)

# For each prompt of the tour, the command that the scripted model asks for, and its answer.
MODEL = {
    "Fix the typo in hello.txt.": ("sed -i s/Helo/Hello/ hello.txt", 'I changed "Helo" to "Hello".'),
    "Copy hello.txt to ../backup.": ("cp hello.txt ../backup", "I was not allowed to write there."),
    "Try again.": ("cp hello.txt ../backup", "The copy is in ../backup."),
}
# What differs from one machine or run to the next.
VARYING = {r"ses_[0-9a-f]{32}\b": "ID", r"ses_[0-9a-f]{8}\b": "SHORT_ID", r"after [\d.]+s": "TIME", r"ABI \d+": "ABI"}


def tour() -> list[tuple[str, str]]:
    """Each command in the page's `console` blocks, with the output that is shown for it."""
    blocks = [text for language, text in CODE_BLOCK.findall((DOCS / "start.md").read_text()) if language == "console"]
    return re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", "".join(blocks), re.M)


def with_script(command: str) -> str:
    """Adds the scripted model's steps to the command's prompt."""
    for prompt, (shell, answer) in MODEL.items():
        steps = json.dumps([{"shell": shell}, {"text": answer}])
        command = command.replace(f'"{prompt}"', shlex.quote(f"{prompt} SCRIPT: {steps}"))
    return command


def is_shown_as(printed: str, shown: str) -> bool:
    """`...` stands for any lines if it is alone on its line, and otherwise for a part of one."""
    for varying, name in VARYING.items():
        printed, shown = re.sub(varying, name, printed), re.sub(varying, name, shown)
    pattern = ""
    for line in shown.splitlines(keepends=True):
        pattern += r"(?:.*\n)*" if line == "...\n" else ".*".join(map(re.escape, line.split("...")))
    return re.fullmatch(pattern, printed) is not None


def test_the_tour_prints_what_the_page_shows(root: Path, model_env: dict[str, str]) -> None:
    commands = tour()
    named = {word for command, _ in commands for word in command.split()}
    assert named >= {"doctor", "claude", "diff", "undo", "redo", "allow", "resume"}

    # A reader has the state directory in its default place, and one shell, which remembers `cd`.
    env = {name: value for name, value in model_env.items() if name != "STOCKADE_HOME"}
    directory = root / "directory"
    directory.write_text(env["HOME"])
    for command, shown in commands:
        done = subprocess.run(
            ["bash", "-ec", f"{with_script(command)}\nprintf %s $PWD >{directory}"],
            cwd=directory.read_text(),
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=120,
        )
        printed = done.stdout.replace(env["HOME"], "/home/you")
        assert done.returncode == 0, f"$ {command}\n{printed}"
        assert is_shown_as(printed, shown), f"$ {command}\n{printed}\nThe page shows:\n{shown}"


def prose(page: Path) -> str:
    return CODE_BLOCK.sub("", page.read_text())


def anchors(page: Path) -> set[str]:
    """The anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def relative_links(page: Path) -> list[tuple[Path, str]]:
    """The file and the anchor of each link and picture."""
    targets = re.findall(r"\]\(([^)]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    parts = [target.partition("#") for target in targets if "://" not in target]
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in parts]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(PROJECT)))
def test_every_link_resolves(page: Path) -> None:
    broken = [
        f"{file}#{anchor}"
        for file, anchor in relative_links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_index_lists_every_page() -> None:
    index = DOCS / "README.md"
    listed = {file for file, _ in relative_links(index)}
    assert set(DOCS.rglob("*.md")) - listed == {index}
