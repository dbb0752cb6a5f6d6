"""Writes 200 MB of made-up Claude Code transcripts under HOME_DIR, and prints their true totals as JSON.

Usage: python3 scripts/bench_suite/corpus.py HOME_DIR
"""

import json
import random
import sys
import uuid
from collections import Counter
from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

FILES = 200
TURNS = 17
CALLS_PER_TURN = 8
MODELS = ["claude-sonnet-4-5-20250929", "claude-haiku-4-5-20251001"]
WORDS = ["the", "parser", "returns", "an", "error", "when", "a", "row", "is", "missing", "so", "check", "its", "cache"]
CODE = [
    "    let {0} = {1}.get(&key).copied().unwrap_or_default();",
    '\tif err := {0}.Load("{1}.json"); err != nil {{',
    "    return [item.{0} for item in {1} if item is not None]",
    "// {0} is read before {1}, since the order decides the result.",
    '    const {0} = text.split("\\n").map((line) => line.{1});',
    "test {0}::{1} ... ok",
    "    }}",
    "",
]

Record = dict[str, Any]


class Writer:
    def __init__(self) -> None:
        self.random = random.Random(1)
        self.totals: Counter[str] = Counter()
        self.code = [self.random.choice(CODE).format(*self.random.sample(WORDS, 2)) for _ in range(2000)]
        self.code += ["\x1b[32m✓\x1b[0m café → 完了"] * 20

    def id(self) -> str:
        return str(uuid.UUID(int=self.random.getrandbits(128), version=4))

    def prose(self, words: int) -> str:
        return " ".join(self.random.choices(WORDS, k=words)) + "."

    def output(self) -> str:
        """Most outputs are short, and a few hold much of the text."""
        return "\n".join(self.random.choices(self.code, k=1 + int(self.random.lognormvariate(3.49, 1))))

    def response(self, model: str, blocks: list[Record]) -> Iterator[Record]:
        """One line a block, each with the whole usage."""
        pick = self.random.randint
        counts = Counter(
            input=pick(1, 50), cache_read=pick(9000, 90000), cache_write=pick(0, 4000), output=pick(2, 900)
        )
        calls = sum(block["type"] == "tool_use" for block in blocks)
        self.totals.update(counts, responses=1, tool_calls=calls)
        usage = {
            "input_tokens": counts["input"],
            "cache_creation_input_tokens": counts["cache_write"],
            "cache_read_input_tokens": counts["cache_read"],
            "output_tokens": counts["output"],
            "service_tier": "standard",
        }
        name = self.id().replace("-", "")
        for block in blocks:
            message = {"id": f"msg_{name}", "type": "message", "role": "assistant", "model": model, "content": [block]}
            ending = {"stop_reason": "tool_use" if calls else "end_turn", "stop_sequence": None, "usage": usage}
            yield {"type": "assistant", "message": message | ending, "requestId": f"req_{name}"}

    def turn(self, model: str) -> Iterator[Record]:
        yield {"type": "user", "message": {"role": "user", "content": self.prose(40)}}
        for _ in range(CALLS_PER_TURN):
            name, output = f"toolu_{self.id()[:23]}", self.output()
            command = {"command": f'grep -rn "{self.prose(2)}" src', "description": self.prose(6)}
            call = {"type": "tool_use", "id": name, "name": "Bash", "input": command}
            yield from self.response(model, [{"type": "text", "text": self.prose(50)}, call])
            result = {"tool_use_id": name, "type": "tool_result", "content": output, "is_error": False}
            yield {
                "type": "user",
                "message": {"role": "user", "content": [result]},
                "toolUseResult": {"stdout": output, "stderr": "", "interrupted": False},
            }
        blocks = [{"type": "thinking", "thinking": self.prose(120)}, {"type": "text", "text": self.prose(150)}]
        yield from self.response(model, blocks)
        yield {"type": "system", "subtype": "turn_duration", "durationMs": self.random.randint(2000, 90000)}

    def session(self, number: int, name: str) -> Iterator[str]:
        parent, time = None, datetime(2026, 1, 1) + timedelta(hours=4 * number)
        for _ in range(TURNS):
            for record in self.turn(MODELS[number % len(MODELS)]):
                own, time = self.id(), time + timedelta(seconds=3)
                start = {"parentUuid": parent, "isSidechain": False, "userType": "external", "cwd": "/srv/app"}
                session = {"sessionId": name, "version": "2.1.0", "gitBranch": "main"}
                end = {"uuid": own, "timestamp": time.isoformat(timespec="milliseconds") + "Z"}
                yield json.dumps(start | session | record | end, ensure_ascii=False, separators=(",", ":")) + "\n"
                parent = own


def main(home: Path) -> None:
    writer = Writer()
    for number in range(FILES):
        name = writer.id()
        file = home / f".claude/projects/-srv-app{number % 10}/{name}.jsonl"
        file.parent.mkdir(parents=True, exist_ok=True)
        lines = list(writer.session(number, name))
        writer.totals.update(files=1, lines=len(lines), bytes=file.write_bytes("".join(lines).encode()))
    print(json.dumps(writer.totals))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
