"""Samsung's backend keeps ATen's ops, and moves each encoding into the node's `meta`."""

METADATA = {
    "quantize_attrs": {"scale": "scales", "zero_point": "zero_points", "dtype": "quant_dtype"}
}
