"""Sums and integrals of an exponential, differentiable to any order."""
