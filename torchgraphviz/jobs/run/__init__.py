"""`torchgraphviz run`: one batch through a model, looked into. It has no public function.

values.py          runs it, and keeps the tensors that were asked for
expectations.py    holds them against `--expect`
times.py           times each op, for `--profile`
"""
