# Copy to .github/workflows/. Make the snapshot with: torchgraphviz draw model.pt2 -o baseline.json
name: Review the model

on: pull_request

permissions:
  contents: read

env:
  MODEL: model.pt2
  BASELINE: baseline.json

defaults:
  run:
    shell: bash

jobs:
  review:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5

      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"

      - name: Install
        run: pip install torchgraphviz -r requirements.txt

      # Your own script, which ends with torch.export.save(program, path).
      - name: Export
        run: python export_model.py "$MODEL"

      - name: Draw
        run: |
          torchgraphviz draw "$MODEL" -o review/model -f md,svg,xlsx
          cat review/model.md >> "$GITHUB_STEP_SUMMARY"

      # Status 1 only says that the two differ, which is for the reviewer to judge.
      - name: Compare with the snapshot
        run: |
          if [ -f "$BASELINE" ]; then
            torchgraphviz diff "$BASELINE" "$MODEL" -o review/diff || [ $? -eq 1 ]
            cat review/diff.md >> "$GITHUB_STEP_SUMMARY"
          else
            echo "Nothing to compare with: commit review/baseline.json as $BASELINE." >> "$GITHUB_STEP_SUMMARY"
          fi
          torchgraphviz draw "$MODEL" -o review/baseline.json

      - name: Check
        run: torchgraphviz check "$MODEL"

      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v5
        with:
          name: model-review
          path: review/
