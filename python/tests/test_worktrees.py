import subprocess
from pathlib import Path

import pytest
import stockade
from stockade.worktrees import Worktree


def git(root: Path, env: dict[str, str], *words: str) -> str:
    return subprocess.check_output(["git", *words], cwd=root / "ws", env=env, text=True).strip()


@pytest.fixture
def base(root: Path, env: dict[str, str]) -> str:
    (root / "home/.gitconfig").write_text("[user]\nname = Test\nemail = test@example.test\n")
    git(root, env, "init", "-qb", "main")
    git(root, env, "commit", "-qm", "start", "--allow-empty")
    return git(root, env, "rev-parse", "HEAD")


def test_tasks_in_worktrees_are_merged_and_move_no_other_branch(root: Path, env: dict[str, str], base: str) -> None:
    with stockade.serve(env=env) as client:
        for name in ("one", "two"):
            with Worktree(client, root / "ws", name) as tree:
                script = f"git commit -qm early --allow-empty; git update-ref refs/heads/main HEAD; echo >{name}"
                run = client.call("run.launch", command=["sh", "-c", script], workspace=tree)
                assert len(client.session(run["session"]).wait()["denials"]) == 1
            head = git(root, env, "rev-parse", tree.branch)
            assert tree.close() == {"branch": f"stockade/{name}", "base": base, "head": head, "dirty": False}
        again = Worktree(client, root / "ws", "two")
        assert not (again.path / "two").exists()
        assert git(root, env, "rev-parse", "main", again.kept[0]["branch"]).split() == [base, head]
    git(root, env, "merge", "-q", "stockade/one", "stockade-kept/two/1")
    assert git(root, env, "ls-files").split() == ["one", "two"]


def test_a_worktree_is_not_taken_from_under_a_run(root: Path, env: dict[str, str], base: str) -> None:
    with stockade.serve(env=env) as client:
        tree = Worktree(client, root / "ws", "one", root / "trees")
        run = client.call("run.launch", command=["sleep", "100"], workspace=tree)
        with pytest.raises(stockade.StockadeError, match="session_busy"):
            tree.close()
        with pytest.raises(stockade.StockadeError, match="session_busy"):
            Worktree(client, root / "ws", "one", root / "trees")
        client.session(run["session"]).cancel()
        subprocess.run(["git", "tag", "v1"], cwd=tree, env=env, check=True)
        with pytest.warns(UserWarning, match="the tag v1"):
            assert tree.close()["head"] == base
        with pytest.raises(stockade.StockadeError, match="`id` must be"):
            Worktree(client, root / "ws", "../up")
