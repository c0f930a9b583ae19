"""From `Contents`, a model or a diff with its findings, to files.

`formats` names the writer of each format. `diagram` has pictures laid out (`dot`, `layout`),
`workbook` fills sheets (`tables`, `columns`, `sheets`), and `files` puts the results in place.
"""
