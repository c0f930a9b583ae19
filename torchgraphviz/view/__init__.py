"""From a graph, and the marks to show on it, to what a picture shows. Nothing here runs Graphviz.

The default picture starts in `overview`:

    outline             ops become units: layers, scales, and the work between them
    blocks, repeats     units become stacks of like blocks, by module paths or by their order
    places              the units that do the same work in each block become one place
    structure           holds those three results, which the workbook needs too
    place_cards, ports  each place gets a card (`brief`) with a bar for each block (`bars`)
    arrange             each card gets a row

The pictures of every op (`whole`) and the page's (`levels`) nest `units` in a `tree`, which
`compose` turns into cards. Apart from these, `grid` tabulates blocks by layer.
"""
