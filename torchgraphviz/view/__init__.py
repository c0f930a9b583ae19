"""From a graph, and the marks to show on it, to what a picture shows. Nothing here lays out.

Ops become units, which are nested by module (`units`). Like blocks are folded
(`repeats`), and `choose` opens as many groups as fit. `compose` turns the result into
cards (`cards`, `rows`) and edges. Apart from that, `grid` tabulates blocks by layer.
"""
