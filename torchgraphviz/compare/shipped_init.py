"""A backend's own form of a program, such as a .pte, beside the program that it came from.

In: the two graphs, paired by `match/`. Out: the backend's graph with the program's names (`names`),
or what differs between them (`edges`, `order`, `encodings` and `weights`, gathered in a `Tally`).
"""
