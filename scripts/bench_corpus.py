"""Writes made-up transcripts of one CLI under HOME_DIR, and prints their true totals and their make-up as JSON.

Usage: python3 scripts/bench_corpus.py claude|codex HOME_DIR

The files follow 611 published sessions in number, in size, and in the share and mean size of each kind of record.
The classes Claude and Codex give those figures. The median file has 300 to 400 KB and the largest 4 MB, and
4 bytes in 100 are backslashes, which cost a parser more than other bytes do.
"""

import base64
import json
import math
import random
import statistics
import sys
import uuid
from collections import Counter
from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

LARGEST_FILE = 4_000_000
MEDIAN_FILE = 330_000
WORDS = ["the", "parser", "returns", "an", "error", "when", "a", "row", "is", "missing", "so", "check", "its", "cache"]
CODE = [
    "    let {0} = {1}.get(&key).copied().unwrap_or_default();",
    '\t\tif err := {0}.Load("{1}.json"); err != nil {{',
    "    return [item.{0} for item in {1} if item]",
    "// {0} is read before {1}, since the order decides the result.",
    "export function {0}(request: Request, options: Options): Promise<{1}> {{",
    '    const {0} = text.split("\\n").{1}();',
    '  "{0}": "{1}",',
    "src\\{0}\\{1}.ts",
    "test {0}::{1} ... ok",
    "\t{0}({1})",
    "    }}",
    "",
]
RARE_CODE = ["\x1b[32m✓\x1b[0m {0}", "{0}: café — 完了"]

Record = dict[str, Any]
# A record, with the kind under which its bytes are counted.
Counted = tuple[str, Record]


def compact(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


class Writer:
    """What the writers of both CLIs share: seeded text, and the true totals."""

    files: int
    # How widely the sizes of files spread, which decides their sum.
    spread: float

    def __init__(self) -> None:
        self.random = random.Random(1)
        self.totals: Counter[str] = Counter()
        self.time = datetime(2026, 1, 1)
        # Both are too long for a processor to learn where the escapes are.
        lines = self.random.choices(CODE * 15 + RARE_CODE, k=100_000)
        self.all_code = "\n".join(line.format(*self.random.sample(WORDS, 2)) for line in lines)
        self.all_prose = " ".join(
            self.random.choices(WORDS * 30 + ["it.\n\n", "it:\n-", '"it"'] * 4 + ["—"], k=500_000)
        )

    def id(self) -> str:
        return str(uuid.UUID(int=self.random.getrandbits(128), version=4))

    def name(self, prefix: str) -> str:
        return f"{prefix}_{self.random.getrandbits(96):024x}"

    def now(self) -> str:
        self.time += timedelta(seconds=3)
        return self.time.isoformat(timespec="milliseconds") + "Z"

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def excerpt(self, text: str, mean: int, spread: float) -> str:
        """Most texts are short, and a few hold many of the bytes."""
        length = 1 + min(60_000, int(self.random.lognormvariate(math.log(mean) - spread**2 / 2, spread)))
        start = self.random.randrange(len(text) - length)
        return text[start : start + length]

    def code(self, mean: int) -> str:
        return self.excerpt(self.all_code, mean, 1.2)

    def prose(self, mean: int) -> str:
        return self.excerpt(self.all_prose, mean, 0.6)

    def encrypted(self, mean: int) -> str:
        return base64.b64encode(self.random.randbytes(len(self.prose(mean)) * 3 // 4)).decode()

    def sizes(self) -> list[int]:
        curve = statistics.NormalDist(math.log(MEDIAN_FILE), self.spread)
        sizes = [min(LARGEST_FILE, int(math.exp(curve.inv_cdf((n + 0.5) / self.files)))) for n in range(self.files)]
        self.random.shuffle(sizes)
        return sizes

    def path(self, name: str) -> str:
        raise NotImplementedError

    def session(self, name: str) -> Iterator[Counted]:
        """Records without end. A turn's last one is of the kind `end`, and a file may stop after it."""
        raise NotImplementedError


class Claude(Writer):
    """527 files with 469 MB. Of the bytes, and in the mean:

    user 58%, 8,235; assistant 22%, 1,797; a sub-agent's progress 12%, 7,326; other progress 5%, 770.
    """

    files = 527
    spread = 1.72

    def path(self, name: str) -> str:
        return f".claude/projects/-srv-app{self.random.randrange(20)}/{name}.jsonl"

    def response(self, blocks: list[Record]) -> Iterator[Record]:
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
            "server_tool_use": {"web_search_requests": 0, "web_fetch_requests": 0},
            "service_tier": "standard",
            "cache_creation": {"ephemeral_5m_input_tokens": 0, "ephemeral_1h_input_tokens": counts["cache_write"]},
            "inference_geo": "not_available",
        }
        start = {"model": "claude-sonnet-4-5-20250929", "id": self.name("msg"), "type": "message", "role": "assistant"}
        end = {"stop_reason": "tool_use" if calls else "end_turn", "stop_sequence": None, "usage": usage}
        request = self.name("req")
        for block in blocks:
            yield {"message": start | {"content": [block]} | end, "requestId": request, "type": "assistant"}

    def tool(self) -> tuple[str, Record, str, Record]:
        """A tool's name and input, its result for the model, and its result for the CLI."""
        file = f"/srv/app/src/{self.random.choice(WORDS)}.ts"
        if self.chance(0.4):
            text = self.code(5100)
            lines = text.split("\n")
            numbered = "\n".join(f"{number:6}→{line}" for number, line in enumerate(lines, 1))
            read = {"filePath": file, "content": text, "numLines": len(lines), "startLine": 1, "totalLines": len(lines)}
            return "Read", {"file_path": file}, numbered, {"type": "text", "file": read}
        if self.chance(0.35):
            old, new = self.code(850), self.code(1250)
            lines = [f"-{line}" for line in old.split("\n")] + [f"+{line}" for line in new.split("\n")]
            patch = [{"oldStart": 9, "oldLines": 7, "newStart": 9, "newLines": 8, "lines": lines}]
            edit = {"filePath": file, "oldString": old, "newString": new, "originalFile": self.code(8200)}
            edit_input = {"replace_all": False, "file_path": file, "old_string": old, "new_string": new}
            return "Edit", edit_input, f"{file} was updated.", edit | {"structuredPatch": patch, "userModified": False}
        output = self.code(1300)
        ran = {"stdout": output, "stderr": "", "interrupted": False, "isImage": False}
        return "Bash", {"command": self.code(200), "description": self.prose(40)}, output, ran

    def call(self, blocks: list[Record]) -> Iterator[Record]:
        call_id, (name, tool_input, content, result) = self.name("toolu"), self.tool()
        yield from self.response([*blocks, {"type": "tool_use", "id": call_id, "name": name, "input": tool_input}])
        block = {"tool_use_id": call_id, "type": "tool_result", "content": content}
        yield {"type": "user", "message": {"role": "user", "content": [block]}, "toolUseResult": result}

    def progress(self, data: Record) -> Record:
        return {
            "type": "progress",
            "data": data,
            "toolUseID": self.name("toolu"),
            "parentToolUseID": self.name("toolu"),
        }

    def sub_agent(self) -> Iterator[Counted]:
        agent = {"type": "agent_progress", "prompt": self.prose(1600), "agentId": self.id()[:7]}
        for _ in range(4):
            for record in self.call([]):
                message = record | {"uuid": self.id(), "timestamp": self.now()}
                yield "progress of a sub-agent", self.progress({"message": message, "normalizedMessages": []} | agent)

    def turn(self) -> Iterator[Counted]:
        backup = {"backupFileName": self.name("v1"), "version": 1, "backupTime": self.now()}
        backups = {f"src/{word}/{word}{n}.ts": backup for word in WORDS[: self.random.randrange(14)] for n in range(3)}
        snapshot = {"messageId": self.id(), "trackedFileBackups": backups, "timestamp": self.now()}
        yield "other", {"type": "file-history-snapshot", "snapshot": snapshot, "isSnapshotUpdate": False}
        yield "user", {"type": "user", "message": {"role": "user", "content": self.prose(400)}}
        for _ in range(self.random.randint(1, 12)):
            blocks: list[Record] = []
            if self.chance(0.35):
                blocks.append({"type": "thinking", "thinking": self.prose(700), "signature": self.encrypted(1000)})
            if self.chance(0.5):
                blocks.append({"type": "text", "text": self.prose(450)})
            yield from ((record["type"], record) for record in self.call(blocks))
            while self.chance(0.52):
                hook = {"hookEvent": "PostToolUse", "hookName": "PostToolUse:Bash", "command": self.code(240)}
                yield "other progress", self.progress({"type": "hook_progress"} | hook)
        if self.chance(0.22):
            yield from self.sub_agent()
        yield from (("assistant", record) for record in self.response([{"type": "text", "text": self.prose(1200)}]))
        yield "end", {"type": "system", "subtype": "turn_duration", "durationMs": self.random.randint(2000, 90000)}

    def session(self, name: str) -> Iterator[Counted]:
        parent = None
        session = {"userType": "external", "cwd": "/srv/app", "sessionId": name, "version": "2.1.63"}
        while True:
            for kind, record in self.turn():
                if "snapshot" not in record:
                    start = (
                        {"parentUuid": parent, "isSidechain": False} | session | {"gitBranch": "main", "slug": "a-b"}
                    )
                    parent = self.id()
                    record = start | record | {"uuid": parent, "timestamp": self.now()}
                yield kind, record


class Codex(Writer):
    """84 files with 58 MB. Of the bytes, and in the mean:

    function_call_output 39%, 3,086; exec_command_end 14%, 2,957; token_count 8%, 618; message 7%, 899;
    other calls and outputs 14%; turn_context 4%; session_meta 4%.
    """

    files = 84
    spread = 1.33

    def path(self, name: str) -> str:
        return f".codex/sessions/{self.time:%Y/%m/%d/rollout-%Y-%m-%dT%H-%M-%S}-{name}.jsonl"

    def line(self, counted_as: str, kind: str, payload: Record) -> Counted:
        return counted_as, {"timestamp": self.now(), "type": kind, "payload": payload}

    def message(self, role: str) -> Iterator[Counted]:
        text, is_user = self.prose(720), role == "user"
        content = [{"type": "input_text" if is_user else "output_text", "text": text}]
        yield self.line("message", "response_item", {"type": "message", "role": role, "content": content})
        event = {"type": "user_message" if is_user else "agent_message", "message": text[:300]}
        yield self.line("other", "event_msg", event)

    def token_count(self, running: Counter[str]) -> Counted:
        pick = self.random.randint
        fresh, cached, output = pick(1, 4000), pick(9000, 90000), pick(20, 900)
        self.totals.update(input=fresh, cache_read=cached, output=output, responses=1)
        last = {
            "input_tokens": fresh + cached,
            "cached_input_tokens": cached,
            "output_tokens": output,
            "reasoning_output_tokens": pick(0, 20),
            "total_tokens": fresh + cached + output,
        }
        running.update(last)
        info = {"total_token_usage": dict(running), "last_token_usage": last, "model_context_window": 258400}
        window = {"used_percent": float(pick(0, 99)), "window_minutes": 300, "resets_at": 1767225600}
        limits = {"limit_id": "codex", "primary": window, "secondary": window, "plan_type": None}
        return self.line("token_count", "event_msg", {"type": "token_count", "info": info, "rate_limits": limits})

    def call(self, turn: str) -> Iterator[Counted]:
        call = {"call_id": self.name("call")}
        self.totals.update(tool_calls=1)
        if self.chance(0.14):
            patch = {"type": "custom_tool_call", "status": "completed", "name": "apply_patch", "input": self.code(3600)}
            yield self.line("other calls and outputs", "response_item", patch | call)
            output = compact({"output": self.code(100), "metadata": {"exit_code": 0, "duration_seconds": 0.1}})
            applied = {"type": "custom_tool_call_output", **call, "output": output}
            yield self.line("other calls and outputs", "response_item", applied)
            return
        command, output = self.code(120), self.code(2780)
        arguments = compact({"cmd": command, "workdir": "/srv/app", "max_output_tokens": 4000})
        started = {"type": "function_call", "name": "exec_command", "arguments": arguments}
        yield self.line("other calls and outputs", "response_item", started | call)
        if self.chance(0.375):
            ended = {
                "type": "exec_command_end",
                **call,
                "turn_id": turn,
                "command": ["/bin/bash", "-lc", command],
                "cwd": "/srv/app",
                "parsed_cmd": [{"type": "unknown", "cmd": command}],
                "source": "unified_exec_startup",
                "stdout": "",
                "stderr": "",
                "aggregated_output": self.code(2120),
                "exit_code": 0,
                "duration": {"secs": 0, "nanos": self.random.randrange(10**9)},
                "formatted_output": "",
                "status": "completed",
            }
            yield self.line("exec_command_end", "event_msg", ended)
        yield self.line(
            "function_call_output", "response_item", {"type": "function_call_output", **call, "output": output}
        )

    def turn(self, running: Counter[str]) -> Iterator[Counted]:
        turn = self.id()
        yield self.line("other", "event_msg", {"type": "task_started", "turn_id": turn, "model_context_window": 258400})
        policy = {"type": "workspace-write", "network_access": False, "exclude_slash_tmp": False}
        context = {"turn_id": turn, "cwd": "/srv/app", "approval_policy": "never", "sandbox_policy": policy}
        settings = {"model": "gpt-5-codex", "effort": "high", "summary": "auto", "user_instructions": self.prose(2500)}
        yield self.line("turn_context", "turn_context", context | settings)
        yield from self.message("user")
        for _ in range(self.random.randint(1, 16)):
            if self.chance(0.35):
                reasoning = {"type": "reasoning", "summary": [], "encrypted_content": self.encrypted(1300)}
                yield self.line("other", "response_item", reasoning)
            if self.chance(0.44):
                yield from self.message("assistant")
            for _ in range(1 + self.chance(0.27)):
                yield from self.call(turn)
            yield self.token_count(running)
        yield from self.message("assistant")
        yield self.token_count(running)
        ended = {"type": "task_complete", "turn_id": turn, "last_agent_message": self.prose(500)}
        yield self.line("end", "event_msg", ended)

    def session(self, name: str) -> Iterator[Counted]:
        meta = {"id": name, "timestamp": self.now(), "cwd": "/srv/app", "originator": "codex_exec"}
        origin = {"cli_version": "0.118.0", "source": "exec", "base_instructions": {"text": self.prose(26000)}}
        yield self.line("session_meta", "session_meta", meta | origin)
        running: Counter[str] = Counter()
        while True:
            yield from self.turn(running)


def main(writer: Writer, home: Path) -> None:
    sizes: list[int] = []
    records: Counter[str] = Counter()
    taken: Counter[str] = Counter()
    backslashes = 0
    for wanted in writer.sizes():
        name, content = writer.id(), bytearray()
        file = home / writer.path(name)
        for kind, record in writer.session(name):
            line = f"{compact(record)}\n".encode()
            content += line
            counted_as = "other" if kind == "end" else kind
            records[counted_as] += 1
            taken[counted_as] += len(line)
            # The last turn runs over by about as much as is left out here.
            if kind == "end" and len(content) >= wanted - 60_000:
                break
        file.parent.mkdir(parents=True, exist_ok=True)
        sizes.append(file.write_bytes(content))
        backslashes += content.count(b"\\")
    total = sum(sizes)
    kinds = {kind: f"{size / total:.0%}, mean {size // records[kind]}" for kind, size in taken.most_common()}
    files = {"files": len(sizes), "bytes": total, "median": statistics.median_low(sizes), "largest": max(sizes)}
    print(json.dumps({"totals": writer.totals, **files, "backslashes": f"{backslashes / total:.1%}", "kinds": kinds}))


if __name__ == "__main__":
    writers = {"claude": Claude, "codex": Codex}
    if len(sys.argv) != 3 or sys.argv[1] not in writers:
        sys.exit(__doc__)
    main(writers[sys.argv[1]](), Path(sys.argv[2]))
