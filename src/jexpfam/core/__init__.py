"""Internal: `Family` and what follows from it. Import the public names from `jexpfam`."""
