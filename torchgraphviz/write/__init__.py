"""From `Contents`, a model with its findings and a job's overlay, to files.

`formats` names the writer of each format. `diagram` has pictures laid out (`dot`, `layout`),
`workbook` fills sheets (`tables`, `sheets`, `table_rows`), and `files` puts the results in place.
"""
