# One job runs the agent and can only read. A second, in which nothing of the agent's runs, opens
# a pull request from its patch. Copy this to .github/workflows/, and replace OWNER/stockade@REF.
# In the repository's settings, allow GitHub Actions to create pull requests.
name: agent pull request
on:
  workflow_dispatch:
    inputs:
      task:
        description: What the agent should do
        required: true

permissions:
  contents: read

jobs:
  agent:
    runs-on: ubuntu-24.04
    outputs:
      has-patch: ${{ steps.agent.outputs.patch != '' }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: npm install --global @anthropic-ai/claude-code
      - id: agent
        uses: OWNER/stockade@REF
        with:
          prompt: ${{ inputs.task }}
          options: --timeout 20m --max-tokens 2000000
        env:
          ANTHROPIC_API_KEY: ${{ secrets.ANTHROPIC_API_KEY }}
      - if: always() && steps.agent.outputs.results != ''
        uses: actions/upload-artifact@v4
        with:
          name: stockade
          path: ${{ steps.agent.outputs.results }}

  pull-request:
    needs: agent
    if: needs.agent.outputs.has-patch == 'true'
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      pull-requests: write
    env:
      BRANCH: agent/${{ github.run_id }}-${{ github.run_attempt }}
    steps:
      # The same commit as the agent had, even if the branch has moved since.
      - uses: actions/checkout@v6
        with:
          ref: ${{ github.sha }}
      - uses: actions/download-artifact@v5
        with:
          name: stockade
          path: ${{ runner.temp }}/stockade
      # Build and test nothing here: this job's token can write.
      - name: Commit the patch
        run: |
          git switch --create "$BRANCH"
          git apply --whitespace=nowarn "$RUNNER_TEMP/stockade/changes.patch"
          # The checkout is fresh, so --force adds only the ignored files that the agent committed.
          git add --all --force
          git -c user.name='github-actions[bot]' \
            -c user.email='41898282+github-actions[bot]@users.noreply.github.com' \
            commit --message "Apply the agent's changes"
          git push origin "$BRANCH"
      - name: Open the pull request
        run: |
          # A description holds 65,536 characters. The last line may be cut, so it is dropped.
          head -c 60000 "$RUNNER_TEMP/stockade/summary.md" | head -n -1 >"$RUNNER_TEMP/body.md"
          gh pr create --base "$GITHUB_REF_NAME" --head "$BRANCH" \
            --title "The agent's changes" --body-file "$RUNNER_TEMP/body.md"
        env:
          GH_TOKEN: ${{ github.token }}
