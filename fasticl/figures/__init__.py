"""Figures. They read only `Results`, write no file, and leave matplotlib's global state alone."""
