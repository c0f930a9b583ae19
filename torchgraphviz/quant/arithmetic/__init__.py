"""Quantization that is spelled as arithmetic, by hand or by a decomposition.

Only what is proved counts: `clamp(round(x / s) + zp)` in `quantize`, `(q - zp) * s` in any order in
`dequantize`, and `(x @ q) * s` in `products`. Other ops stay in view, and the weights that they
read are marked as unreadable.
"""
