"""Makes each fuzz target's first inputs and its dictionary, from the fixtures and the sources.

Usage, at the repository's root: python3 fuzz/seeds.py STOCKADE CORPUS_DIR
"""

import contextlib
import hashlib
import http.client
import io
import itertools
import json
import re
import sqlite3
import subprocess
import sys
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tomllib

sys.path.append("scripts")
import bench_corpus

HARNESSES = {file.stem: tomllib.loads(file.read_text()) for file in Path("harnesses").glob("*.toml")}
# Where each target's parsers are. Their names and short strings make its dictionary.
SOURCES = {
    "bundles": ["src/bundle/manifest.rs", "src/receipt/seal/*.rs", "src/receipt/mod.rs"],
    "contracts": ["src/contract/json.rs", "src/plan/policy.rs", "src/harness/check.rs"],
    "globs": ["src/harness/glob.rs"],
    "readers": ["src/transcript/formats/**/*.rs"],
    "redaction": ["src/redact/*.rs"],
    "streams": ["src/gateway/reading.rs"],
}


def lines(records: Any) -> str:
    return "".join(json.dumps(record, separators=(",", ":")) + "\n" for record in records)


def rows(script: str) -> Iterator[dict[str, Any]]:
    database = sqlite3.connect(":memory:")
    database.executescript(script)
    database.row_factory = sqlite3.Row
    for (table,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
        for row in map(dict, database.execute(f'SELECT * FROM "{table}"')):
            for name, value in row.items():
                with contextlib.suppress(TypeError, ValueError):
                    row[name] = value.hex() if isinstance(value, bytes) else json.loads(value)
            yield {"table": table, "session": str(row.get("session_id", row.get("id"))), "key": [], "row": row}


def readers() -> Iterator[str]:
    for file in filter(Path.is_file, Path("tests/fixtures").glob("*/**/*")):
        text, path = file.read_text(), Path(*file.parts[3:])
        if file.suffix == ".sql":
            text, path = lines(rows(text)), path.with_suffix("")
        elif file.suffix == ".json":
            text = lines([json.loads(text)])
        for store in (store for harness in HARNESSES.values() for store in harness["stores"]):
            if path.is_relative_to(store["root"]):
                yield f"{store['format']} {path.relative_to(store['root'])}\n{text}"

    claude = lines(record for _, record in itertools.islice(bench_corpus.Claude().session("s"), 4))
    result = {"type": "tool_result", "tool_use_id": "t", "content": "ok"}
    claude += lines(
        [
            {"type": "api-request", "id": "r", "requestDigest": "d"},
            {"type": "user", "uuid": "u", "message": {"content": [result]}},
            {"type": "assistant", "isApiErrorMessage": False, "requestRef": "r", "message": {"content": []}},
            {"type": "cost-state", "totalCostUSD": 1, "modelUsage": {"m": {"inputTokens": 99999, "outputTokens": 9}}},
        ]
    )
    usage = {"input_tokens": 9, "cached_input_tokens": 2, "output_tokens": 3}
    payloads: list[tuple[str, Any]] = [
        ("session_meta", {"id": "s", "forked_from_id": "p", "cwd": "/w"}),
        ("event_msg", {"type": "task_started"}),
        ("turn_context", {"model": "m", "user_instructions": 'Say "yes".\n' * 20}),
        ("response_item", {"type": "function_call", "call_id": "c", "name": "shell", "arguments": "{}"}),
        ("token_usage_record", {"response_id": "r", "usage": usage}),
        ("event_msg", {"type": "token_count", "info": {"total_token_usage": usage, "last_token_usage": usage}}),
        ("event_msg", {"type": "task_complete"}),
    ]
    codex = lines({"type": kind, "payload": payload} for kind, payload in payloads)
    for heading, text in ("claude-code.projects-jsonl p/s.jsonl", claude), ("codex.rollout-jsonl s.jsonl", codex):
        yield from (f"{heading}\n{text}", f"{heading}\n{text}\f{text}")


def globs() -> Iterator[str]:
    for store in (store for harness in HARNESSES.values() for store in harness["stores"]):
        for pattern, own in itertools.product(store["files"], ["", " x"]):
            yield f"{pattern}{own}\n" + re.sub(r"\*+|\{id}", "x", pattern)


def contracts() -> Iterator[str]:
    yield from (
        f"harness cli -p hi --resume=x -ab -- c\n{file.read_text()}" for file in Path("harnesses").glob("*.toml")
    )
    yield from (f"policy\n{file.read_text()}" for file in Path("policies").glob("*.toml"))
    yield 'policy\nread = ["link/.."]\ntimeout = "1h30m"\nallow_hosts = ["a.test"]\nundo_limit = "2G"\nmax_cost = 1.5'
    paths = {"allowed_prefixes": ["docs", "~/x"], "markdown_only_prefixes": ["docs"], "protected_paths": ["link/a"]}
    yield "write\n" + json.dumps({"execution_root": ".", "read_path_aliases": [["/a", "/b"]]} | paths)
    yield "write\n" + json.dumps({"execution_root": "."} | paths)
    yield 'git\n[core]\n\tbare\n\thooksPath = "a b" ; c\n[includeIf "gitdir:~/x/"]\n\tpath = a\\\nb\n# end\n'
    for rule in "*.a.test:443", "192.0.2.0/24", "[2001:db8::/32]:443", "*":
        yield from (f"host {host}\n{rule}" for host in ["b.a.test.", "192.0.2.1", "[2001:db8::1]"])


def streams() -> Iterator[str]:
    routes = ["messages", "responses", "chat/completions", "m:generateContent", "m:streamGenerateContent?alt=sse"]
    with subprocess.Popen([sys.argv[1], "scripted-model"], stdout=subprocess.PIPE, text=True, env={}) as model:
        try:
            assert model.stdout
            port = int(re.findall(r"127\.0\.0\.1:(\d+)", model.stdout.readline())[0])
            for route, stream in itertools.product(routes, [False, True]):
                request = {"model": "m", "stream": stream, "stream_options": {"include_usage": True}}
                connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
                connection.request("POST", f"/v1/{route}", json.dumps(request))
                yield "\x01\x05!~\n" + connection.getresponse().read().decode()
        finally:
            model.kill()


def redaction() -> Iterator[str]:
    yield 'é"\\n\nsay @ then password: hunter22 and https://a:swordfish…'
    yield 'a b\n{"token": "@", "password": 12345678, "n": [1, "Bearer \\u00e9@"]}'
    yield from (f"x\n{line}" for line in Path("src/redact/tests.rs").read_text().splitlines() if '"' in line)


def bundles() -> Iterator[str]:
    for session in Path("tests/stored").glob("*/sessions/*"):
        names = [session / "session.json", *sorted(filter(Path.is_file, session.glob("runs/1/**/*")))]
        whole = {str(file.relative_to(session)): file.read_text() for file in names}
        header = {"version": 1, "session": session.name, "runs": 1, "redacted": False}
        small = dict.fromkeys(sorted(whole), "{}") | {"session.json": json.dumps(header)}
        for files in whole, whole | {"runs/1/run.json": "{}"}, small:
            entries = [{"path": path, "original_sha256": "", "content": text} for path, text in files.items()]
            yield "manifest\n" + lines([header, *entries])
        digests = {path: hashlib.sha256(text.encode()).hexdigest() for path, text in small.items()}
        listed = [{"path": k, "original_sha256": v, "sha256": v, "size": len(small[k])} for k, v in digests.items()]
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w", format=tarfile.GNU_FORMAT) as tar:
            for path, text in {"manifest.jsonl": lines([header, *listed]), **small}.items():
                entry = tarfile.TarInfo(path)
                entry.size = len(text)
                tar.addfile(entry, io.BytesIO(text.encode()))
        yield "tar\n" + archive.getvalue().decode()


def dictionary(target: str) -> str:
    source = "".join(file.read_text() for pattern in SOURCES[target] for file in Path().glob(pattern))
    words = set(re.findall(r'"([\w./*{}<>\[\]:=-]{2,40})"', source, re.ASCII))
    words |= {f'\\"{name}\\":' for name in re.findall(r"^ +(?:pub )?(\w+): ", source, re.MULTILINE)}
    words |= {str(2**64 - 1), "null", "true", "../", "\\\\ud800"}
    return "".join(f'"{word}"\n' for word in sorted(words))


if __name__ == "__main__":
    for make in bundles, contracts, globs, readers, redaction, streams:
        folder = Path(sys.argv[2], make.__name__)
        folder.mkdir(parents=True, exist_ok=True)
        folder.with_suffix(".dict").write_text(dictionary(make.__name__))
        for number, seed in enumerate(make()):
            (folder / f"seed-{number}").write_bytes(seed.encode())
