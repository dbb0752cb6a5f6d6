name: stockade
description: Runs an agent CLI under a write contract that the kernel enforces, and reports what it did
branding: {icon: shield, color: gray-dark}

inputs:
  package:
    description: A file with stockade's wheel, .deb or tarball. Without one, the action uses the stockade on PATH or builds it
    default: ""
  prompt:
    description: What the agent gets on standard input. It is the only input that is safe for untrusted text
    default: ""
  command:
    description: The agent and its arguments. Quotes group words, and nothing is expanded
    default: claude -p
  options:
    description: Options of `stockade run`, such as `--timeout 20m`. Quotes group words, and nothing is expanded
    default: ""
  policy:
    description: A policy's name or file
    default: ci
  working-directory:
    description: The agent's workspace
    default: .
  secrets:
    description: The names of variables whose values are secrets, whatever they look like, with spaces, commas or line ends between them
    default: ""
  patch:
    description: Whether to hand over the run's changes as a patch, and fail if it cannot be
    default: "true"

outputs:
  exit-code:
    description: The exit code of the run
    value: ${{ steps.run.outputs.exit-code }}
  ending:
    description: The kind of the run's ending; empty if the launch was refused
    value: ${{ steps.run.outputs.ending }}
  error:
    description: The error code, if stockade refused or failed
    value: ${{ steps.run.outputs.error }}
  session:
    description: The session's id
    value: ${{ steps.run.outputs.session }}
  tokens:
    description: Input, cache reads, cache writes and output together; empty if unknown
    value: ${{ steps.run.outputs.tokens }}
  accuracy:
    description: Whether `tokens` and `cost-usd` are `exact`, a `lower_bound` or `unknown`
    value: ${{ steps.run.outputs.accuracy }}
  cost-usd:
    description: The cost; empty if unknown
    value: ${{ steps.run.outputs.cost-usd }}
  changes:
    description: How many of the project's files the run changed; empty if that was not observed
    value: ${{ steps.run.outputs.changes }}
  refusals:
    description: How many calls were refused; empty if that was not observed
    value: ${{ steps.run.outputs.refusals }}
  results:
    description: A directory to upload, with the summary, the bundle, the patch and the result
    value: ${{ steps.run.outputs.results }}
  bundle:
    description: The redacted bundle in that directory; empty if the launch was refused
    value: ${{ steps.run.outputs.bundle }}
  patch:
    description: The exact patch in that directory; empty if nothing changed, or if there is an error
    value: ${{ steps.run.outputs.patch }}
  result:
    description: The file in that directory with the agent's final answer, redacted; empty if it gave none
    value: ${{ steps.run.outputs.result }}
  receipt:
    description: The file of the redacted receipt
    value: ${{ steps.run.outputs.receipt }}

runs:
  using: composite
  steps:
    - id: run
      shell: bash
      run: exec bash "$GITHUB_ACTION_PATH/scripts/action"
      env:
        INPUT_PACKAGE: ${{ inputs.package }}
        INPUT_PROMPT: ${{ inputs.prompt }}
        INPUT_COMMAND: ${{ inputs.command }}
        INPUT_OPTIONS: ${{ inputs.options }}
        INPUT_SECRETS: ${{ inputs.secrets }}
        INPUT_PATCH: ${{ inputs.patch }}
        INPUT_POLICY: ${{ inputs.policy }}
        INPUT_WORKING_DIRECTORY: ${{ inputs.working-directory }}
