"""How close two sets of values are.

tallies.py      running sums of error, whose size does not depend on the number of batches
metrics.py      SQNR, KL and top-1 agreement of a model's outputs
closeness.py    one value of the runtime against the program's
"""
