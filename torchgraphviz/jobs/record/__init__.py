"""`torchgraphviz record`: every stage of a lowering, from a script that knows nothing of us.

In: a Python command. Out: a folder with a snapshot and a diagram of each stage, and two reports.

Two processes take part, so that a crash of the script cannot take the report with it.

    ours            reporting.py starts Python, with startup/sitecustomize.py on its path
    the script's    hooks.py wraps the library functions in its table; watchers.py says what each
                    call means; recorder.py writes the snapshots and journal.py's account of them
    ours again      following.py follows each tensor through the snapshots; reporting.py writes
"""
