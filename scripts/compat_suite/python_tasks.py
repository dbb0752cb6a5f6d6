"""Tasks with Python, its package managers and conda."""

from __future__ import annotations

from .registries import URLS
from .task import Task

PYPROJECT = '[project]\nname = "app"\nversion = "1.0"\nrequires-python = ">=3.9"\ndependencies = ["greet"]\n'
UV = {"pyproject.toml": PYPROJECT}
POETRY = {
    "pyproject.toml": f"""{PYPROJECT}
[tool.poetry]
package-mode = false

[[tool.poetry.source]]
name = "mirror"
url = "{URLS["pypi"]}/simple"
"""
}
VENV = "python3 -m venv .venv"
SCRIPT = '# /// script\n# dependencies = ["shout"]\n# ///\nimport shout\nshout.main()\n'
TEST = "def test_writes(tmp_path):\n    (tmp_path / 'a').write_text('a')\n"
POOL = "import multiprocessing as m\nif __name__ == '__main__':\n    print(m.Pool(2).map(abs, [-1, -2]))\n"
SHARED_MEMORY = """
from multiprocessing import shared_memory
block = shared_memory.SharedMemory(create=True, size=8)
print(block.size)
block.unlink()
"""

TASKS = [
    Task(
        "pip: a new environment",
        f"{VENV}; .venv/bin/pip install -r requirements.txt >&2; .venv/bin/greet",
        {"requirements.txt": "greet\n"},
        after=".venv/bin/pip install shout >&2; .venv/bin/pip freeze",
    ),
    Task("pip: add to the user's environment", ". .venv/bin/activate; pip -q install shout; pip freeze", before=VENV),
    Task(
        "pip: the index in a variable",
        "pip download -q greet",
        home={".config/pip/pip.conf": ""},
        env={"PIP_INDEX_URL": f"{URLS['pypi']}/simple"},
    ),
    Task("uv: sync and run", "uv sync; uv run greet", UV, after="uv add shout; uv run shout"),
    Task("uv: add a package", "uv add shout; uv run shout", UV, "uv sync", "uv run --locked shout"),
    Task("uv: pip install", "uv venv; uv pip install greet; uv pip freeze", after=".venv/bin/greet"),
    Task("uv: uvx", "uvx shout"),
    Task("uv: a script with dependencies", "uv run script.py", {"script.py": SCRIPT}),
    Task("poetry: install and run", "poetry install >&2; poetry run greet", POETRY, after="poetry run greet"),
    Task("poetry: run in the user's environment", "poetry run greet", POETRY, "poetry install"),
    Task("poetry: add a package", "poetry add shout >&2", POETRY, "poetry install", "poetry run shout"),
    Task(
        "poetry: add in the project's environment",
        "poetry add shout >&2",
        {**POETRY, "poetry.toml": "[virtualenvs]\nin-project = true\n"},
        before="poetry install",
        after="poetry run shout",
    ),
    Task(
        "conda: an environment in the project",
        "conda create -qy -p ./conda-env greet >&2; conda-env/bin/greet",
        after="conda install -qy -p ./conda-env shout >&2; conda-env/bin/shout",
    ),
    Task(
        "conda: run in a named environment",
        "conda run -n work greet",
        before="conda create -qy -p ~/.conda/envs/work greet",
    ),
    Task("python: pytest", "pytest -q >&2", {"test_a.py": TEST}),
    Task(
        "python: PYTHONPATH",
        "python3 -c 'import helper'",
        home={"code/lib/helper.py": "print('helper')"},
        env={"PYTHONPATH": "/mnt/dev/code/lib"},
    ),
    Task("python: a process pool", "python3 pool.py", {"pool.py": POOL}),
    Task("python: shared memory", "python3 shared.py", {"shared.py": SHARED_MEMORY}),
]
