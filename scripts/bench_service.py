"""The service's figures. `scripts/bench service` runs this in an empty workspace."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import stockade

RUNS, RESPONSES = 64, 200

# A stand-in for Claude Code. It waits until all have started, and then every figure is its own number.
AGENT = r"""
mkdir -p ~/.claude/projects/p; : >"up/$N"
until [ -e go ]; do sleep 0.2; done
for r in $(seq "$RESPONSES"); do
  echo '{"type":"assistant","message":{"id":"'$r'","model":"m'$N'","stop_reason":"end_turn","content":[],
    "usage":{"input_tokens":'$N',"output_tokens":2}}}' | tr -d '\n'; echo
done >>~/.claude/projects/p/$2.jsonl
echo >"made/$N"; "$STOCKADE_BIN" context set own number "$N"
"""


def start(client: stockade.Client, number: int) -> stockade.Session:
    session = client.create_session()
    session.bind({"execution_root": Path.cwd(), "allowed_prefixes": ["up", "made"]})
    session.start(["sh", "agent"], harness="claude", env={"N": str(number), "RESPONSES": str(RESPONSES)})
    return session


def is_whole(number: int, session: stockade.Session) -> bool:
    receipt = session.wait()
    events = session.call("events.list", limit=2000)["events"]
    found = [
        receipt["evidence"]["status"],
        receipt["usage"]["input"],
        [change["path"] for change in receipt["changes"]],
        [item["event"]["model"] for item in events if item["event"]["type"] == "model_response"],
        session.get("own", "number"),
    ]
    return found == [
        "complete",
        number * RESPONSES,
        [f"made/{number}", f"up/{number}"],
        [f"m{number}"] * RESPONSES,
        number,
    ]


def main() -> None:
    Path("agent").write_text(AGENT)
    for name in ("up", "made"):
        Path(name).mkdir()
    numbers = range(1, RUNS + 1)
    with stockade.serve() as client, ThreadPoolExecutor(RUNS) as pool:
        began = time.monotonic()
        sessions = list(pool.map(lambda number: start(client, number), numbers))
        started = time.monotonic() - began
        while len(list(Path("up").iterdir())) < RUNS:
            time.sleep(0.05)
        Path("go").touch()
        whole = sum(pool.map(is_whole, numbers, sessions))
        print(
            f"{RUNS} runs at once: started in {started:.2f} s, done in {time.monotonic() - began:.1f} s, {whole} whole"
        )

        for key in range(255):
            sessions[0].set("full", str(key), "x" * 4000)
        times = []
        for turn in range(5000):
            began = time.perf_counter()
            sessions[0].get("full", str(turn % 255))
            times.append(time.perf_counter() - began)
        size = sessions[0].call("context.snapshot")["bytes"]
        print(f"A read from a context of {size} bytes, connecting included: {statistics.median(times) * 1e6:.0f} us")
    if whole != RUNS:
        raise SystemExit("evidence was lost or mixed")


main()
