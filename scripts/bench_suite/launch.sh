# What a run costs to start, and to leave idle. Sourced by scripts/bench.

launch() {
  (launch_as "$(id -u)")
  if [ "$(id -u)" = 0 ]; then
    # Only root's launch looks for the system's private files, and most users are not root.
    local uid=60000
    while getent passwd $uid >/dev/null; do uid=$((uid + 1)); done
    (launch_as $uid setpriv --reuid $uid --regid $uid --clear-groups)
  fi
}

# launch_as UID [COMMAND THAT BECOMES IT...]
launch_as() {
  local own=$work/user-$1 rounds=${ROUNDS:-500}
  mkdir "$own" "$own"/{empty,settled}
  # This user may be unable to reach the originals.
  cp "$stockade" "$project/scripts/interleave.py" "$own"
  git init -q "$own/ws" && cd "$own/ws"
  ordinary_settings "$own/settled"
  chown -R "$1" "$own" && chmod go+rx "$work"

  local run="$own/stockade run -q" as_user=("${@:2}" "${cleared[@]}" STOCKADE_HOME="$own/state")
  with_peers /bin/true
  "${as_user[@]}" HOME="$own/empty" /usr/bin/python3 "$own/interleave.py" "A whole run of true, as uid $1" "$rounds" \
    "${peers[0]}" "full=$run -- /bin/true" "--shared-tmp off=$run --shared-tmp off -- /bin/true" \
    "landlock=$run --enforcement landlock -- /bin/true" "${peers[@]:1}" bare=/bin/true
  "${as_user[@]}" HOME="$own/settled" /usr/bin/python3 "$own/interleave.py" "The same, with settings in HOME" "$rounds" \
    "${peers[0]}" "full=$run -- /bin/true"
}

# Fills a HOME with what a developer has there, all of which a launch reads and carries in.
ordinary_settings() {
  mkdir -p "$1"/{.cargo,.config/git,.config/pip,.ssh}
  printf '%s\n' '[user]' 'name = A Developer' 'email = developer@example.com' '[init]' 'defaultBranch = main' \
    '[pull]' 'rebase = true' '[alias]' 'st = status --short' >"$1/.gitconfig"
  printf '%s\n' .DS_Store '*.swp' >"$1/.config/git/ignore"
  printf '%s\n' fund=false save-exact=true >"$1/.npmrc"
  printf '%s\n' '[global]' 'timeout = 60' >"$1/.config/pip/pip.conf"
  printf '%s\n' '[alias]' 'b = "build"' >"$1/.cargo/config.toml"
  printf '%s\n' 'Host *' 'ServerAliveInterval 60' >"$1/.ssh/config"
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
