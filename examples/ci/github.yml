# One agent, on request. Copy this to .github/workflows/, and replace OWNER/stockade@REF.
name: agent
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
    steps:
      - uses: actions/checkout@v6
        with:
          # Nothing here needs the job's token after the checkout.
          persist-credentials: false
      - run: npm install --global @anthropic-ai/claude-code
      - id: agent
        uses: OWNER/stockade@REF
        with:
          command: claude -p
          prompt: ${{ inputs.task }}
          options: --timeout 20m --max-tokens 2000000
        env:
          ANTHROPIC_API_KEY: ${{ secrets.ANTHROPIC_API_KEY }}
      - if: always() && steps.agent.outputs.results != ''
        uses: actions/upload-artifact@v4
        with:
          name: stockade
          path: ${{ steps.agent.outputs.results }}
