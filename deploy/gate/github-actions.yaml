# A GitHub Actions workflow that fails if a candidate server is worse than the current one.
# Copy it to .github/workflows/, and call it from the workflow that deploys the candidate.
name: Deploy gate
on:
  workflow_call:
    inputs:
      current-url: {type: string, required: true}
      candidate-url: {type: string, required: true}
      image: {type: string, required: true, description: Built from benchd's deploy/Dockerfile.}
    secrets:
      token: {required: true}
permissions: {}
jobs:
  compare:
    runs-on: self-hosted  # a runner that can reach both servers
    timeout-minutes: 15
    container:
      image: ${{ inputs.image }}
      options: --user root  # the runner's own files belong to another user
    steps:
      - name: Compare the two servers
        shell: bash
        env:
          CURRENT_URL: ${{ inputs.current-url }}
          CANDIDATE_URL: ${{ inputs.candidate-url }}
          LLM_TOKEN: ${{ secrets.token }}
        # Any status but 0 fails the job: 1 is worse, and 3 is inconclusive.
        run: >-
          benchd compare "$CURRENT_URL" "$CANDIDATE_URL" --token-env LLM_TOKEN
          --tolerance 10% --same-answers --duration 10m
          --markdown gate.md --junit gate.xml --json gate.json
      - name: Show the verdict
        if: always()
        shell: bash
        run: cat gate.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: deploy-gate
          path: gate.*
