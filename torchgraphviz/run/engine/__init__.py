"""One interpreter, and one way to edit what it runs, under every job.

model.py                      opens one method, to run many times
flattening.py, schedule.py    make it one fx graph, and work out its order and memory
execution.py                  runs that op by op
roundings.py, grids.py        find where it rounds a tensor, and to which values
editing.py                    switches those roundings off, or changes them
reference.py                  opens the float model, and finds each weight's float values
cutting.py                    exports a part of it as a program of its own
isolation.py                  keeps all this apart from the caller's modes and random state
"""
