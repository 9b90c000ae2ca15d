"""From rows to an optimum with a status."""
