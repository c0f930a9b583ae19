# Copy to .github/workflows/, and set the repository variable TORCHGRAPHVIZ_URL to where you cloned
# torchgraphviz from, with a commit: git+https://HOST/PATH.git@COMMIT.
name: Review the model

on: pull_request

permissions:
  contents: read
  pull-requests: write

env:
  # Your own script. It saves the quantized program under its first argument, and the float one
  # under its second, with torch.export.save.
  EXPORT: python export_model.py
  # With this file, both branches are exported and run, which gives a verdict.
  INPUTS: inputs.npz
  # Without it, the model is compared with this snapshot.
  BASELINE: baseline.json

defaults:
  run:
    shell: bash

jobs:
  review:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
        with:
          # The commit is a merge, whose first parent is the base branch.
          fetch-depth: 2
          persist-credentials: false

      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"

      - name: Install
        env:
          URL: ${{ vars.TORCHGRAPHVIZ_URL }}
        run: pip install "${URL:?Set the variable TORCHGRAPHVIZ_URL}" -r requirements.txt

      - name: Export
        run: |
          $EXPORT "$PWD/model.pt2" "$PWD/float.pt2"
          if [ -f "$INPUTS" ]; then
            git worktree add --detach "$RUNNER_TEMP/base" HEAD^
            (cd "$RUNNER_TEMP/base" && $EXPORT "$RUNNER_TEMP/base.pt2" "$RUNNER_TEMP/float.pt2")
          fi

      - name: Draw
        run: |
          torchgraphviz draw model.pt2 -o review/model -f md,svg,xlsx
          torchgraphviz draw model.pt2 -o review/baseline.json

      # Status 1 only says that the two differ, which is for the reviewer to judge.
      - name: Compare
        run: |
          if [ -f "$INPUTS" ]; then
            torchgraphviz diff "$RUNNER_TEMP/base.pt2" model.pt2 -o review/diff \
              --inputs "$INPUTS" --reference float.pt2 || [ $? -eq 1 ]
          elif [ -f "$BASELINE" ]; then
            torchgraphviz diff "$BASELINE" model.pt2 -o review/diff || [ $? -eq 1 ]
          else
            echo "Nothing to compare with: commit review/baseline.json as $BASELINE." > review/diff.md
          fi
          cat review/diff.md review/model.md >> "$GITHUB_STEP_SUMMARY"

      # A pull request from a fork may not comment. Its verdict is in the job's summary.
      - name: Post the verdict
        if: github.event.pull_request.head.repo.full_name == github.repository
        env:
          GH_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.pull_request.number }}
        # All workflows comment as one user, so a marker tells which comment is this one's.
        run: |
          marker='<!-- torchgraphviz review -->'
          printf '%s\n\n%s\n' "$(cat review/diff.md)" "$marker" > "$RUNNER_TEMP/comment.md"
          issues="repos/$GITHUB_REPOSITORY/issues"
          ours=".[] | select(.user.type == \"Bot\" and (.body | contains(\"$marker\"))) | .id"
          id=$(gh api --paginate "$issues/$NUMBER/comments" --jq "$ours" | tail -n 1)
          if [ -n "$id" ]; then
            gh api -X PATCH "$issues/comments/$id" -F "body=@$RUNNER_TEMP/comment.md" --silent
          else
            gh api -X POST "$issues/$NUMBER/comments" -F "body=@$RUNNER_TEMP/comment.md" --silent
          fi

      - name: Check
        run: torchgraphviz check model.pt2

      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: model-review
          path: review/
