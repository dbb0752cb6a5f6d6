"""Tasks with git. Commit ids hold the time, so the tasks print subjects."""

from __future__ import annotations

from .task import Task

LOG = "git log --format='%an %s %D' --name-status; git status -sb"
COMMIT = "echo more >> README.md; git commit -qam second"
BRANCH = "git switch -qc topic; echo topic > topic.txt; git add -A; git commit -qm topic; git switch -q main"
EDITOR_SETTINGS = {".vscode/settings.json": "{}\n"}
HOOK = "printf '#!/bin/sh\\necho checked > checked\\n' > .git/hooks/pre-commit; chmod +x .git/hooks/pre-commit"

TASKS = [
    Task("git: commit", f"{COMMIT}; {LOG}", after="git fsck"),
    Task(
        "git: diff, blame and grep", "echo more >> README.md; git diff; git blame -s README.md | wc -l; git grep -n A"
    ),
    Task("git: stash", "echo more >> README.md; git stash -q; git status -s; git stash pop -q; git status -s"),
    Task("git: merge", "git merge -q --no-edit topic; git status -sb; ls", before=f"{BRANCH}; {COMMIT}"),
    Task("git: rebase", "git rebase -q main topic; git log --format=%s", before=f"{BRANCH}; {COMMIT}"),
    Task("git: the project's hook", COMMIT, before=HOOK),
    Task("git: an alias", "touch new; git st"),
    Task("git: the global ignore file", "touch .env new; git add -A; git status -s"),
    Task("git: set a local option", "git config user.name Other", after="git config user.name"),
    Task("git: rename a branch", "git branch -m main trunk", after="git status -sb", has_remote=True),
    Task("git: add a remote", "git remote add fork https://example.test/fork", after="git remote"),
    Task(
        "git: fetch and pull",
        "git pull -q; git log --format=%s",
        before=f"{COMMIT}; git push -q; git reset -q --hard @~",
        has_remote=True,
    ),
    Task(
        "git: push a new branch",
        f"git switch -qc f; {COMMIT}; git push -qu origin f",
        after="git status -sb",
        has_remote=True,
    ),
    Task("git: track a remote branch", "git switch -qc f origin/main", after="git status -sb", has_remote=True),
    Task(
        "git: add a submodule",
        "git submodule -q add git://127.0.0.1/project lib",
        after="git status -s",
        has_remote=True,
    ),
    Task(
        "git: a worktree in the project",
        "git worktree add -q build; git -C build status -sb; git worktree remove build",
    ),
    Task(
        "git: switch across editor settings",
        "git switch -q topic; cat .vscode/settings.json",
        EDITOR_SETTINGS,
        before="git switch -qc topic; echo '[]' > .vscode/settings.json; git commit -qam topic; git switch -q main",
        after="git status -s",
    ),
    Task(
        "git: commit in a subdirectory",
        "echo b >> a; git commit -qam a; git log --format=%s",
        {"src/a": "a\n"},
        start="src",
    ),
]
