"""Pickling: the stored format, and how functions enter it."""
