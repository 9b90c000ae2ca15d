"""Internal: numerical tools that know nothing of families."""
