# One agent in GitLab CI. Set ANTHROPIC_API_KEY as a masked variable.
agent:
  # Replace it with an image of yours that has stockade, the agent's CLI and git.
  image: registry.example.com/your-image:latest
  variables:
    TASK: List the broken links in the manual
    STOCKADE_HOME: /tmp/stockade-$CI_JOB_ID
  script:
    # An older runner puts the job's token in the remote's address, where the agent could read it.
    - git remote remove origin || true
    - printf '%s' "$TASK" | stockade run --policy ci --timeout 20m -- claude -p
  after_script:
    # The agent could have left a link under this name.
    - rm -rf stockade-results && mkdir stockade-results
    - stockade export --format bundle -o stockade-results/run.tar.zst
    - stockade export --format html -o stockade-results/run.html
    # Last, since it fails if the changes hold a secret.
    - stockade export --format patch -o stockade-results/changes.patch
  artifacts:
    when: always
    paths: [stockade-results/]
