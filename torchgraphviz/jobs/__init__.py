"""One folder for each thing that a user can ask for.

A folder's `__init__.py` has its public function and says what its other files do. `result.py` is
what that returns, and `overlay.py` is how `draw_graph` shows it. Its command is in `cli/`, under
the same name. Importing a folder does not import torch; calling into it may.
"""
