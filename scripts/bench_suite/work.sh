# What a run costs the work inside it. Sourced by scripts/bench.

make_crate() {
  [ ! -d crate ] || return 0
  mkdir -p crate/.cargo
  cp -r "$project"/{Cargo.toml,Cargo.lock,crates,src,harnesses,policies,schemas} crate
  (cd crate && cargo vendor --locked 2>/dev/null >.cargo/config.toml)
}

build() {
  make_crate
  local job="sh -c 'cd crate && rm -rf target && cargo build --offline --quiet --target-dir target -p clap -p toml -p zstd'"
  compare PATH="$(rustc --print sysroot)/bin:/usr/bin:/bin" -- "cargo build of clap, toml and zstd from nothing" 3 "bare=$job" "full=$full $job"
}

# A stand-in agent builds in six steps, and edits 20 files in each. Without the gateway, that is one step.
# $BEFORE may name a stockade that has no steps, such as release 0.1.0, to compare with.
steps() {
  make_crate
  cat >agent <<'SHELL'
set -e
cd crate && rm -rf target
for package in clap toml zstd clap toml zstd; do
  curl -so /dev/null -H "x-api-key: $ANTHROPIC_API_KEY" -d '{"messages": []}' "$ANTHROPIC_BASE_URL/v1/messages"
  ls src/cli/*.rs | head -20 | xargs sed -i "1i// $package"
  cargo build --offline --quiet --target-dir target -p $package
done
SHELL
  echo target >crate/.gitignore
  local run="run -q --harness claude" contenders=()
  [ -z "${BEFORE:-}" ] || contenders=("no steps=env STOCKADE_HOME=$work/before $(cd "$project" && realpath "$BEFORE") $run -- sh agent")
  compare "${as_claude[@]}" PATH="$(rustc --print sysroot)/bin:/usr/bin:/bin" -- "cargo build in six steps" 5 "${contenders[@]}" \
    "one step=$stockade $run --gateway off -- sh agent" "six steps=$stockade $run -- sh agent" \
    "with target/ too=$stockade $run --undo-all -- sh agent" "bare=sh agent"
  rm crate/.gitignore
  [ "$("$stockade" steps --json | grep -c '"turn"')" -ge 6 ]
}

blocked() {
  local writes='for n in $(seq 5000); do : >file; done'
  compare -- "5,000 writes, alone and beside 16 opens that block" 9 "alone=$full bash -c '$writes'" \
    "beside=$full bash -c 'rm -f pipe; mkfifo pipe; for n in {1..16}; do : >pipe & done; $writes; kill \$(jobs -p)'"
}

# The listener is the command's own, which the broker has to make sure of for each connection.
connect() {
  cc -O2 -o connect "$project/scripts/bench_suite/connect.c"
  compare -- "50,000 connections to a loopback listener" 9 "bare=./connect 50000" "full=$full ./connect 50000" \
    "open=$stockade run -q --network open -- ./connect 50000" "none=$stockade run -q --network none -- ./connect 50000"
}
