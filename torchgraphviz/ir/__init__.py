"""Frozen data that knows no file format and no torch."""
