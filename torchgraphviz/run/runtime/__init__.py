"""ExecuTorch and its backends, in other processes, since either can crash.

lowering.py             calls the user's own lowering function
process.py, child.py    the two ends of the process in which a .pte runs
file_model.py           makes that look like a model of `engine/`
logs.py                 finds the cause of a failure in what they print
"""
