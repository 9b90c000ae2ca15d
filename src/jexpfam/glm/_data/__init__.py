"""Designs and rows: how they are read, stored and summed over."""
