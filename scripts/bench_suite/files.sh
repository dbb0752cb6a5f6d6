# What a run costs work that is mostly making and removing files. Sourced by scripts/bench.

# Installs a web project's tools, whose files are also the material of the other benchmarks here.
make_packages() {
  [ ! -d "$work/web" ] || return 0
  git init -q "$work/web"
  printf '%s\n' node_modules .cache >"$work/web/.gitignore"
  npm install --prefix "$work/web" --cache "$work/web/.cache" --silent --no-audit --no-fund --ignore-scripts --before 2026-01-01 \
    --omit-lockfile-registry-resolved=false \
    eslint@9 jest@29 react@19 react-dom@19 rxjs@7 typescript@5 webpack@5 express@4 lodash@4 @babel/preset-env@7 lodash-es@4
}

# Copies that many of the packages' files to a new directory, in their own directories.
make_sources() {
  make_packages
  mkdir "$2"
  (cd "$work/web/node_modules" && find . -type f -size -200k -not -path '*/node_modules/*' -not -name '.git*' | sort | sed -n "1,$1p" | tar cT -) | tar xC "$2"
}

# against_bare TITLE ROUNDS SCRIPT
# $BESIDE may name another program that wraps a command. The ratios are then to that one.
against_bare() {
  local job="sh -c '$3'" first=()
  [ -z "${BESIDE:-}" ] || first=("beside=$BESIDE $job")
  compare PREPARE=sync -- "$1" "${ROUNDS:-$2}" "${first[@]}" "bare=$job" "full=$full $job"
}

packages() (
  make_packages
  cd "$work/web"
  against_bare "npm ci of $(find node_modules -type f | wc -l) files, from a warm cache" 9 \
    "npm ci --offline --silent --no-audit --no-fund --ignore-scripts --cache .cache"
)

branches() (
  git init -q -b empty "$work/branches" && cd "$work/branches"
  local commit=(git -c user.name=bench -c user.email=bench@example.com -c gc.auto=0 commit -q --allow-empty -m files)
  "${commit[@]}" && git switch -qc sources
  make_sources 4000 src
  git add -A && "${commit[@]}" && git gc -q && git switch -q empty
  against_bare "Switching to a branch with 4,000 files, and back" 9 "git switch -q sources && git switch -q empty"
)

churn() (
  git init -q "$work/churn" && cd "$work/churn"
  make_sources 3000 files
  tar cf files.tar files && rm -r files
  against_bare "Untar, git add and remove 3,000 files" 9 \
    "tar xf files.tar --no-same-owner --no-same-permissions && cd files && git init -q && git add -A && cd .. && rm -rf files"
)

copy() (
  git init -q "$work/copy" && cd "$work/copy"
  make_sources 3000 files
  against_bare "cp -a and removal of 3,000 files" 9 "cp -a files copied && rm -rf copied"
  echo copied >.gitignore
  against_bare "The same, where git ignores the copy" 9 "cp -a files copied && rm -rf copied"
)
