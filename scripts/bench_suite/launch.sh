# What a run costs to start, and to leave idle. Sourced by scripts/bench.

launch() {
  with_peers /bin/true
  compare -- "A whole run of true" 500 "${peers[0]}" "full=$full /bin/true" "landlock=$landlock /bin/true" "${peers[@]:1}" bare=/bin/true
}

scale() {
  mkdir "$work/large" && git init -q "$work/large"
  STOCKADE_HOME=$work/crowded $full /bin/true
  "$python" - "$work" <<'PYTHON'
import os, pathlib, shutil, sys
work = pathlib.Path(sys.argv[1])
for n in range(100_000):
    (work / f"large/{n // 100}").mkdir(exist_ok=True)
    (work / f"large/{n // 100}/{n}").touch()
[first], [history] = (work / "crowded/sessions").iterdir(), work.glob("crowded/workspaces/*/history.jsonl")
names = ["ses_" + os.urandom(16).hex() for _ in range(30_000)]
line = history.read_text()
history.write_text("".join(line.replace(first.name, name) for name in names))
for name in names:
    shutil.copytree(first, first.with_name(name), copy_function=os.link)
PYTHON
  sync
  compare -- "The same, by what is there already" 500 "empty=env STOCKADE_HOME=$work/empty $full /bin/true" \
    "30,000 sessions=env STOCKADE_HOME=$work/crowded $full /bin/true" \
    "100,000 files=env STOCKADE_HOME=$work/other $stockade run -q -C $work/large -- /bin/true"
}

prefixes() {
  mkdir -p "$work"/listed/{1..10000}
  for count in 1000 10000; do
    seq $count | jq -Rn --arg root "$work/listed" '{execution_root: $root, allowed_prefixes: [inputs]}' >"$work/$count.json"
  done
  compare -- "A whole run of true, by the contract's prefixes" 15 "1,000=$stockade run -q --contract $work/1000.json -- /bin/true" \
    "10,000=$stockade run -q --contract $work/10000.json -- /bin/true"
}

claude() {
  "$project/scripts/install-clis"
  local ask="$project/.tools/node_modules/.bin/claude --allowedTools Bash -p 'RUN: echo x >>notes.txt'"
  compare "${as_claude[@]}" -- "Claude Code, one tool call" 31 "unwrapped=$ask" "full=$full $ask" \
    "unwrapped, new HOME=sh -c \"HOME=\$(mktemp -d -p $work) exec $ask\""
  [ "$(wc -l <notes.txt)" = 93 ]
}

# Both are started inside one run, as the CLI starts its hooks.
hook() {
  echo '{"hook_event_name": "PostToolUse", "tool_response": {"stdout": "done"}}' >event
  cp "$project/scripts/interleave.py" .
  "${cleared[@]}" $full env INPUT=event /usr/bin/python3 interleave.py "The hook that follows each tool call" 500 \
    true=/bin/true "hook=$stockade notes-hook"
}

idle() {
  local pids before
  total() { for pid in $pids; do cat /proc/"$pid"/$1; done | awk "/$2/"' { sum += $2 } END { print sum }'; }
  echo "The supervisor and the keeper, idle for 10 s"
  for harness in none claude; do
    # shellcheck disable=SC2016
    "${cleared[@]}" "${as_claude[@]}" "$stockade" run -q --harness $harness -- sh -c 'echo $PPID >keeper; exec sleep 13' </dev/null &
    sleep 2
    pids="$! $(cat keeper)"
    before=$(total 'task/*/status' ctxt_switches)
    sleep 10
    echo "  harness $harness: $(total smaps_rollup ^Rss:) KiB resident, $(total smaps_rollup ^Pss:) proportional, $(total smaps_rollup ^Anonymous:) anonymous; $(($(total 'task/*/status' ctxt_switches) - before)) wake-ups"
    wait $!
  done
}
