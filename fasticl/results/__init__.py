"""Derives tables from a run folder, without training, torch or user-defined code.

`results.Results` is the entry point. It joins every table to the table of cells, `cells.Cells`.
"""
