"""From `Contents`, a model or a diff with its findings, to files.

`formats` names the writer of each format. `diagram` has pictures laid out (`dot`, `layout`),
`workbook` fills sheets (`tables`, `sheets`, `table_rows`), and `files` puts the results in place.
"""
