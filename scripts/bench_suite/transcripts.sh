# Reading and keeping transcripts. Sourced by scripts/bench.

reading() {
  npm install --prefix "$work/peer" --silent --no-audit --no-fund --ignore-scripts ccusage@20.0.24
  local ccusage cli
  ccusage=$(find "$work/peer/node_modules/@ccusage" -type f -name ccusage)
  chmod +x "$ccusage"
  for cli in claude codex; do
    local home=$work/corpus-$cli truth
    local peer=("$ccusage" "$cli" daily --offline --json) own=("$stockade" read --harness "$cli" --json)
    truth=$("$python" "$project/scripts/bench_corpus.py" "$cli" "$home")
    # check NAME FILTER COMMAND...: each total that FILTER finds in the command's report is the true one.
    check() {
      "${cleared[@]}" HOME="$home" time -f %M -o "$work/$1.peak" "${@:3}" |
        jq -e --argjson truth "$truth" "$2"' | to_entries | all(.value == ($truth.totals[.key] // 0))' >/dev/null ||
        { echo "$1 does not report the true totals of the $cli corpus" >&2 && exit 1; }
    }
    check ccusage '.totals | {input: .inputTokens, output: .outputTokens,
      cache_read: .cacheReadTokens, cache_write: .cacheCreationTokens}' "${peer[@]}"
    check stockade '(.usage | {responses, input, output, cache_read, cache_write})
      + {tool_calls: [.sessions[].tool_calls] | add}' "${own[@]}"
    compare HOME="$home" -- "$(jq -r --arg cli "$cli" '"Reading \(.bytes / 1e6 | round) MB in \(.files) files of \($cli)"' <<<"$truth")" \
      15 "ccusage=${peer[*]}" "stockade=${own[*]}"
    echo "  at the peak: ccusage $(<"$work/ccusage.peak") KiB, stockade $(<"$work/stockade.peak") KiB"
    rm -r "$home"
  done
}

# Each run of a stand-in CLI adds 30 KB to one transcript, in text that compresses little.
resumes() {
  mkdir -p "$work/bin"
  cat >"$work/bin/claude" <<'AGENT'
#!/bin/bash
while [ $# -gt 0 ]; do case $1 in --session-id | --resume) id=$2 ;; esac; shift; done
mkdir -p ~/.claude/projects/p
printf '{"type":"assistant","message":{"id":"m%s","model":"m","stop_reason":"end_turn","content":[{"type":"text","text":"%s"}],"usage":{"input_tokens":1,"output_tokens":2}}}\n' \
  "$(date +%s%N)" "$(head -c 22500 /dev/urandom | base64 -w 12 | tr '\n' ' ')" >>~/.claude/projects/p/"$id".jsonl
AGENT
  chmod +x "$work/bin/claude"
  local state=$work/resumed done=1 began
  local own=("${cleared[@]}" "${as_claude[@]}" PATH="$work/bin:/usr/bin:/bin" STOCKADE_HOME="$state" "$stockade")
  timed() {
    began=$(date +%s%N)
    "${own[@]}" "${@:2}" >/dev/null </dev/null
    printf '; %s %d ms' "$1" $((($(date +%s%N) - began) / 1000000))
  }
  echo "Resuming one transcript"
  "${own[@]}" run -q --strict -- claude -p </dev/null
  for runs in 40 400; do
    for (( ; done < runs - 1; done++)); do "${own[@]}" resume -q -- -p </dev/null; done
    printf '  %d runs' $runs
    timed "the last" resume -q -- -p
    done=$runs
    printf '; on disk %d KiB' "$(du -sk "$state" | cut -f1)"
    timed verify verify
    timed export export --format bundle -o "$work/all.bundle"
    timed "verify of the bundle" verify "$work/all.bundle"
    echo "; the bundle $(du -k "$work/all.bundle" | cut -f1) KiB"
  done
}

memory() {
  local store=$work/home/.claude/projects/p
  local line='{"type":"assistant","message":{"id":"m%d","model":"m","stop_reason":"end_turn","content":[{"type":"text","text":"%s"}],"usage":{"input_tokens":1,"output_tokens":2}}}\n'
  measure() {
    command time -f "  $1: %M KiB at the peak, %e s" "${@:2}" | grep -m1 '"responses"' | sed 's/^ */    /'
  }
  both() {
    measure read "$stockade" read --harness claude --home "$work/home" --json
    measure "live run" env HOME=/nonexistent "$stockade" run -q --harness claude -r "$store" --receipt /dev/stdout -- \
      sh -c "cat $store/s.jsonl >\$HOME/s && mkdir ~/.claude/projects/p && mv ~/s ~/.claude/projects/p/\$1.jsonl"
    "$stockade" rm >/dev/null
  }
  mkdir -p "$store"
  echo "One line of 128 MB"
  # shellcheck disable=SC2059
  printf "$line" 1 "$(head -c 128000000 /dev/zero | tr '\0' x)" >"$store/s.jsonl"
  both
  echo "A file of 10 GB, in 5,000,000 responses"
  awk -v line="$line" 'BEGIN { text = sprintf("%1850s", ""); for (n = 0; n < 5000000; n++) printf line, n, text }' >"$store/s.jsonl"
  both
}
