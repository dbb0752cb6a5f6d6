"""Writes a tiny registry of each kind as static files. Each has the packages `greet` and `shout`."""

from __future__ import annotations

import base64
import gzip
import hashlib
import io
import json
import tarfile
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Literal

NAMES = ("greet", "shout")
Files = Mapping[str, str | bytes]


def encoded(content: str | bytes) -> bytes:
    return content.encode() if isinstance(content, str) else content


def write(root: Path, files: Files) -> None:
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encoded(content))
        if encoded(content).startswith(b"#!"):
            path.chmod(0o755)


def tar(files: Files, mode: Literal["w", "w:gz", "w:bz2"] = "w:gz") -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode, entry.mtime = len(encoded(content)), 0o755, 1_600_000_000
            archive.addfile(entry, io.BytesIO(encoded(content)))
    return buffer.getvalue()


def zipped(files: Files) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            entry = zipfile.ZipInfo(name, (2020, 1, 1, 0, 0, 0))
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, content)
    return buffer.getvalue()


def npm_package(url: str, name: str, scripts: Mapping[str, str]) -> Files:
    command = name.split("/")[-1]
    manifest = {"name": name, "version": "1.0.0", "bin": {command: "cli.js"}, "scripts": scripts}
    archive = tar(
        {
            "package/package.json": json.dumps(manifest),
            "package/index.js": f"module.exports = '{command}'",
            "package/cli.js": "#!/usr/bin/env node\nconsole.log(require('./index.js'))",
        }
    )
    dist = {
        "tarball": f"{url}/{name}/-/{command}-1.0.0.tgz",
        "shasum": hashlib.sha1(archive).hexdigest(),
        "integrity": "sha512-" + base64.b64encode(hashlib.sha512(archive).digest()).decode(),
    }
    listing = {
        "name": name,
        "dist-tags": {"latest": "1.0.0"},
        "versions": {"1.0.0": {**manifest, "dist": dist, "hasInstallScript": bool(scripts)}},
        "time": {"1.0.0": "2020-01-01T00:00:00.000Z", "modified": "2020-01-01T00:00:00.000Z"},
    }
    return {f"{name}/index.json": json.dumps(listing), f"{name}/-/{command}-1.0.0.tgz": archive}


def npm(url: str) -> Files:
    files = dict(npm_package(url, "hooked", {"postinstall": "echo ran > ../../hook-ran"}))
    for name in (*NAMES, "@private/greet"):
        files.update(npm_package(url, name, {}))
    return files


def pypi(_url: str) -> Files:
    files: dict[str, str | bytes] = {}
    for name in NAMES:
        info, wheel = f"{name}-1.0.dist-info", f"{name}-1.0-py3-none-any.whl"
        parts = {
            f"{name}.py": f"WORD = '{name}'\ndef main():\n    print(WORD)\n",
            f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n",
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n",
        }
        archive = zipped({**parts, f"{info}/RECORD": "".join(f"{part},,\n" for part in [*parts, f"{info}/RECORD"])})
        files[wheel] = archive
        link = f"/{wheel}#sha256={hashlib.sha256(archive).hexdigest()}"
        files[f"simple/{name}/index.html"] = f'<!DOCTYPE html><a href="{link}">{wheel}</a>'
    return files


def crates(url: str) -> Files:
    files: dict[str, str | bytes] = {"config.json": json.dumps({"dl": url + "/{crate}.crate"})}
    for name in NAMES:
        package = f"name = '{name}'\nversion = '1.0.0'\n"
        archive = tar(
            {
                f"{name}-1.0.0/Cargo.toml": f"[package]\n{package}edition = '2021'\n",
                f"{name}-1.0.0/Cargo.lock": f"version = 3\n[[package]]\n{package}",
                f"{name}-1.0.0/src/lib.rs": f'pub const WORD: &str = "{name}";',
                f"{name}-1.0.0/src/main.rs": f'fn main() {{ println!("{name}") }}',
            }
        )
        checksum = hashlib.sha256(archive).hexdigest()
        entry = {"name": name, "vers": "1.0.0", "deps": [], "features": {}, "yanked": False, "cksum": checksum}
        files |= {f"{name}.crate": archive, f"{name[:2]}/{name[2:4]}/{name}": json.dumps(entry) + "\n"}
    return files


def go(_url: str) -> Files:
    files: dict[str, str | bytes] = {}
    for name in NAMES:
        module = f"example.test/{name}"
        manifest = f"module {module}\n\ngo 1.21\n"
        source = f'package {name}\n\nconst Word = "{name}"\n'
        files |= {
            f"{module}/@v/list": "v1.0.0\n",
            f"{module}/@v/v1.0.0.info": '{"Version": "v1.0.0"}',
            f"{module}/@v/v1.0.0.mod": manifest,
            f"{module}/@v/v1.0.0.zip": zipped({f"{module}@v1.0.0/go.mod": manifest, f"{module}@v1.0.0/a.go": source}),
        }
    return files


def pom(name: str, rest: str = "") -> str:
    coordinates = f"<groupId>test.example</groupId><artifactId>{name}</artifactId><version>1.0</version>"
    return f"<project><modelVersion>4.0.0</modelVersion>{coordinates}{rest}</project>"


def maven(_url: str) -> Files:
    files: dict[str, str | bytes] = {
        "test/example/parent/1.0/parent-1.0.pom": pom("parent", "<packaging>pom</packaging>")
    }
    for name in NAMES:
        stem = f"test/example/{name}/1.0/{name}-1.0"
        files |= {f"{stem}.pom": pom(name), f"{stem}.jar": zipped({"word.txt": name})}
    return files


def gems(_url: str) -> Files:
    files: dict[str, str | bytes] = {}
    versions = "created_at: 2020-01-01T00:00:00Z\n---\n"
    for name in NAMES:
        specification = (
            f"--- !ruby/object:Gem::Specification\nname: {name}\nversion: !ruby/object:Gem::Version\n  version: '1.0'\n"
            f"platform: ruby\nauthors: [a]\nsummary: a\nrequire_paths: [lib]\nfiles: [lib/{name}.rb]\n"
            "dependencies: []\nspecification_version: 4\n"
        )
        data = tar({f"lib/{name}.rb": f"puts '{name}'"})
        archive = tar({"metadata.gz": gzip.compress(specification.encode()), "data.tar.gz": data}, "w")
        info = f"---\n1.0 |checksum:{hashlib.sha256(archive).hexdigest()}\n"
        versions += f"{name} 1.0 {hashlib.md5(info.encode()).hexdigest()}\n"
        files |= {f"gems/{name}-1.0.gem": archive, f"info/{name}": info}
    return files | {"versions": versions}


def conda(_url: str) -> Files:
    files: dict[str, str | bytes] = {"linux-64/repodata.json": "{}", "linux-aarch64/repodata.json": "{}"}
    listed = {}
    for name in NAMES:
        index = {"name": name, "version": "1.0", "build": "0", "build_number": 0, "depends": [], "subdir": "noarch"}
        parts = {"info/index.json": json.dumps(index), "info/files": f"bin/{name}\n"}
        archive = tar({**parts, f"bin/{name}": f"#!/bin/sh\necho {name}\n"}, "w:bz2")
        files[f"noarch/{name}-1.0-0.tar.bz2"] = archive
        listed[f"{name}-1.0-0.tar.bz2"] = {**index, "size": len(archive), "md5": hashlib.md5(archive).hexdigest()}
    return files | {"noarch/repodata.json": json.dumps({"info": {"subdir": "noarch"}, "packages": listed})}


KINDS: dict[str, Callable[[str], Files]] = {
    "npm": npm,
    "pypi": pypi,
    "crates": crates,
    "go": go,
    "maven": maven,
    "gems": gems,
    "conda": conda,
}
