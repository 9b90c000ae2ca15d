"""Models written as in R, on data frames."""
