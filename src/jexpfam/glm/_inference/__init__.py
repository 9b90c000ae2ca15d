"""From an optimum to a `Fit`, and all that is asked of one."""
