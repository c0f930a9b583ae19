"""A graph as a JSON file without its weights, for users to commit as a baseline.

`writing.py` turns a graph into text, and `reading.py` does the reverse. Both go by `schema.py`.
A snapshot stores facts. What an op is and how it computes are judged again on reading, so that an
improvement of ours never makes a baseline differ from its unchanged model.
"""
