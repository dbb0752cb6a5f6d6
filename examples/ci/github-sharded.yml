# A file of jobs over two machines, and then one account of them all.
# Copy this to .github/workflows/, put jobs.jsonl at the repository's top, and replace OWNER.
name: agents
on: workflow_dispatch

permissions:
  contents: read

env:
  STOCKADE_REPOSITORY: https://github.com/OWNER/stockade

jobs:
  shard:
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2]
    steps:
      - name: Install
        run: |
          cargo install --locked --git "$STOCKADE_REPOSITORY" stockade
          npm install --global @anthropic-ai/claude-code
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - name: Run this shard's jobs
        run: stockade batch jobs.jsonl --shard "$SHARD"
        env:
          SHARD: ${{ matrix.shard }}/${{ strategy.job-total }}
          ANTHROPIC_API_KEY: ${{ secrets.ANTHROPIC_API_KEY }}
      # A hosted runner starts with no sessions. On your own, give each job its own STOCKADE_HOME.
      - name: Bundle them
        if: always()
        run: |
          mkdir -p "$RUNNER_TEMP/bundles"
          sessions=$(stockade list --json)
          for session in $(jq -r '.[].session' <<<"$sessions"); do
            stockade export "$session" --format bundle -o "$RUNNER_TEMP/bundles/$session.tar.zst"
          done
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: bundles-${{ matrix.shard }}
          path: ${{ runner.temp }}/bundles

  total:
    needs: shard
    if: always()
    runs-on: ubuntu-24.04
    steps:
      - name: Install
        run: cargo install --locked --git "$STOCKADE_REPOSITORY" stockade
      - uses: actions/download-artifact@v5
        with:
          pattern: bundles-*
          merge-multiple: true
          path: ${{ runner.temp }}/bundles
      - name: Verify, import and total
        run: |
          for bundle in "$RUNNER_TEMP"/bundles/*; do stockade verify "$bundle"; done
          stockade import "$RUNNER_TEMP"/bundles/*
          table=$(stockade list && echo && stockade list --usage)
          # Indented, it is a block of code that no text within it can end.
          printf '    %s\n' "${table//$'\n'/$'\n'    }" >>"$GITHUB_STEP_SUMMARY"
      - name: Say if a shard failed
        if: needs.shard.result != 'success'
        run: echo "A shard failed, so its jobs may be missing from these totals." >>"$GITHUB_STEP_SUMMARY"
