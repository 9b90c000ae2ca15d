"""Special functions whose values and derivatives hold at the extremes."""
