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
  # With this file, both branches are exported and run, which gives a verdict. Add an array called
  # labels, and they are judged by accuracy. Only that can rank a retrained model.
  INPUTS: inputs.npz
  # Without it, the model is compared with this snapshot.
  BASELINE: baseline.json
  # With "true", the job also fails unless the verdict is "Better" or "About the same".
  GATE: "false"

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

      # The base is checked out in this same folder and installed again. From any other, a package
      # that pip has installed would still be the pull request's. Untracked files stay, so a script
      # that caches its weights here must know when they are stale.
      - name: Export
        run: |
          export PYTHONDONTWRITEBYTECODE=1
          switch_to() {
            git checkout --quiet --force "$1" || return
            if [ -f requirements.txt ]; then pip install --quiet -r requirements.txt; fi
          }
          mkdir -p "$RUNNER_TEMP/base"
          $EXPORT "$RUNNER_TEMP/model.pt2" "$RUNNER_TEMP/float.pt2"
          if [ -f "$INPUTS" ]; then
            head=$(git rev-parse HEAD)
            # The pull request that adds the script has a base without it.
            if ! { switch_to HEAD^ && $EXPORT "$RUNNER_TEMP"/base/{model,float}.pt2; }; then
              rm -f "$RUNNER_TEMP/base/model.pt2"
              echo "::warning::The base branch could not be exported."
            fi
            switch_to "$head"
          fi

      # With no picture beside it, the Markdown has one that GitHub draws by itself.
      - name: Draw
        run: |
          torchgraphviz draw "$RUNNER_TEMP/model.pt2" -o review/model -f svg,xlsx,html
          torchgraphviz draw "$RUNNER_TEMP/model.pt2" -o review/model.md
          torchgraphviz draw "$RUNNER_TEMP/model.pt2" -o review/baseline.json

      - name: Compare
        run: |
          old="$RUNNER_TEMP/base/model.pt2" new="$RUNNER_TEMP/model.pt2" status=2 remark=
          # The status is the verdict, which is posted first. Only an error leaves no report.
          compare() {
            torchgraphviz diff "$old" "$new" "$@" --fail-on worse -o review/diff -f md,xlsx \
              && status=0 || status=$?
            test -f review/diff.md
          }
          if [ -f "$old" ]; then
            if ! compare --inputs "$INPUTS" \
              --reference "$RUNNER_TEMP/base/float.pt2" --reference "$RUNNER_TEMP/float.pt2"; then
              remark="There is no verdict: the two could not be run on $INPUTS. The job's log says why."
              compare
            fi
          else
            old=$BASELINE
            if [ -f "$INPUTS" ]; then remark="The base branch has no model that it can export."; fi
            if [ -f "$old" ]; then compare; fi
          fi
          if [ -f "$old" ]; then
            torchgraphviz diff "$old" "$new" -o review/diff.svg > /dev/null || [ $? -eq 1 ]
            if [ -n "$remark" ]; then printf '\n%s\n' "$remark" >> review/diff.md; fi
            cat review/diff.md review/model.md >> "$GITHUB_STEP_SUMMARY"
          else
            remark=${remark:-"Commit review/baseline.json as $BASELINE, or add $INPUTS."}
            { printf 'Nothing to compare with. %s\n\n' "$remark"; cat review/model.md; } > review/diff.md
            cat review/diff.md >> "$GITHUB_STEP_SUMMARY"
          fi
          echo "$status" > "$RUNNER_TEMP/status"

      # A file that is uploaded by itself opens from its link, with no archive to unpack.
      - id: page
        uses: actions/upload-artifact@v7
        with:
          path: review/model.html
          archive: false

      - id: workbook
        uses: actions/upload-artifact@v7
        with:
          path: review/model.xlsx
          archive: false

      - id: files
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: model-review
          path: review/

      # A pull request from a fork may not comment. Its verdict is in the job's summary.
      - name: Post the verdict
        if: github.event.pull_request.head.repo.full_name == github.repository
        env:
          GH_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.pull_request.number }}
          PAGE: ${{ steps.page.outputs.artifact-url }}
          WORKBOOK: ${{ steps.workbook.outputs.artifact-url }}
          FILES: ${{ steps.files.outputs.artifact-url }}
        # All workflows comment as one user, so a marker tells which comment is this one's.
        run: |
          marker='<!-- torchgraphviz review -->'
          links="[Explore the model]($PAGE) · [Workbook of its scales]($WORKBOOK) · [All files]($FILES)"
          printf '%s\n\n%s\n\n%s\n' "$(cat review/diff.md)" "$links" "$marker" > "$RUNNER_TEMP/comment.md"
          issues="repos/$GITHUB_REPOSITORY/issues"
          ours=".[] | select(.user.type == \"Bot\" and (.body | contains(\"$marker\"))) | .id"
          id=$(gh api --paginate "$issues/$NUMBER/comments" --jq "$ours" | tail -n 1)
          if [ -n "$id" ]; then
            gh api -X PATCH "$issues/comments/$id" -F "body=@$RUNNER_TEMP/comment.md" --silent
          else
            gh api -X POST "$issues/$NUMBER/comments" -F "body=@$RUNNER_TEMP/comment.md" --silent
          fi

      - name: Check
        run: torchgraphviz check "$RUNNER_TEMP/model.pt2"

      - name: Gate
        run: if [ "$GATE" = true ]; then exit "$(cat "$RUNNER_TEMP/status")"; fi
