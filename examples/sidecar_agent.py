#!/usr/bin/env python3
"""A small agent with a shell tool, which gets receipts by writing a sidecar format.

    stockade run --harness sidecar-message -- examples/sidecar_agent.py PROMPT
    stockade run --harness sidecar-session -- examples/sidecar_agent.py --document PROMPT

It talks to the chat-completions API at OPENAI_BASE_URL, with OPENAI_API_KEY and OPENAI_MODEL.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import urllib.error
import urllib.request
import uuid
from pathlib import Path
from typing import Any

HEADER = {"version": 1, "agent_version": "1.0"}
SHELL = {
    "type": "function",
    "function": {
        "name": "shell",
        "description": "Runs a shell command.",
        "parameters": {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]},
    },
}


class Log:
    """sidecar.message-json: a header, then one record on each line."""

    def __init__(self) -> None:
        self.path = new_file("messages", ".jsonl")
        self.add(**HEADER)

    def add(self, **record: object) -> None:
        with self.path.open("a") as log:
            log.write(json.dumps(record) + "\n")


class Document:
    """sidecar.session-json: the header and every record, written again each time."""

    def __init__(self) -> None:
        self.path = new_file("sessions", ".json")
        self.records: list[object] = []

    def add(self, **record: object) -> None:
        self.records.append(record)
        scratch = self.path.with_suffix(".new")
        scratch.write_text(json.dumps({**HEADER, "records": self.records}))
        scratch.replace(self.path)


def new_file(folder: str, suffix: str) -> Path:
    path = Path.home() / ".sidecar" / folder / f"{uuid.uuid4()}{suffix}"
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def ask(messages: list[Any]) -> Any:
    request = urllib.request.Request(
        os.environ["OPENAI_BASE_URL"] + "/chat/completions",
        json.dumps({"model": os.environ["OPENAI_MODEL"], "messages": messages, "tools": [SHELL]}).encode(),
        {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "Content-Type": "application/json"},
    )
    with urllib.request.urlopen(request) as reply:
        return json.load(reply)


def usage_of(reply: Any) -> dict[str, int]:
    usage = reply["usage"]
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    return {
        "input": usage["prompt_tokens"] - cached,
        "cache_read": cached,
        "output": usage["completion_tokens"],
        "reasoning": (usage.get("completion_tokens_details") or {}).get("reasoning_tokens", 0),
    }


def main(store: Log | Document, prompt: str) -> int:
    messages = [{"role": "user", "content": prompt}]
    store.add(type="message", role="user", text=prompt)
    while True:
        try:
            reply = ask(messages)
        except urllib.error.HTTPError as error:
            store.add(type="ending", kind="provider_error", message=str(error), http_status=error.code)
            return 1
        store.add(type="response", id=reply["id"], model=reply["model"], usage=usage_of(reply))
        answer = reply["choices"][0]["message"]
        messages.append(answer)
        if not answer.get("tool_calls"):
            store.add(type="message", role="assistant", text=answer["content"])
            store.add(type="ending", kind="completed")
            print(answer["content"])
            return 0
        for call in answer["tool_calls"]:
            arguments = json.loads(call["function"]["arguments"])
            store.add(type="tool_call", id=call["id"], name="shell", input=arguments)
            done = subprocess.run(arguments["command"], shell=True, capture_output=True, text=True)
            text = done.stdout + done.stderr
            store.add(type="tool_result", id=call["id"], is_error=done.returncode != 0, text=text)
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": text})


if __name__ == "__main__":
    sys.exit(main(Document() if "--document" in sys.argv[1:-1] else Log(), sys.argv[-1]))
