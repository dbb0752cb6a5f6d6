"""The release's packages, made from the debug binary, install and run the real Claude Code."""

import os
import subprocess
import zipfile
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]
BINARY = PROJECT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug/stockade"


def test_each_package_installs_and_runs_claude_code(root: Path) -> None:
    subprocess.run([PROJECT / "scripts/package", BINARY, root / "dist"], check=True)
    checked = subprocess.check_output([PROJECT / "scripts/check-packages", root / "dist"], text=True)
    assert checked.splitlines() == ["ok: tarball", "ok: uv", "ok: pipx", "ok: dpkg"]

    # This binary needs the builder's libraries, so its wheel must not claim to suit other systems.
    [wheel] = (root / "dist").glob("*.whl")
    assert wheel.name.endswith(f"-py3-none-linux_{os.uname().machine}.whl")
    with zipfile.ZipFile(wheel) as archive:
        client = {name for name in archive.namelist() if not name.startswith("stockade-")}
    sources = (PROJECT / "python/stockade").rglob("*.py")
    assert client == {"stockade/py.typed", *(str(file.relative_to(PROJECT / "python")) for file in sources)}
