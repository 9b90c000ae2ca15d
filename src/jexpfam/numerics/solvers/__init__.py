"""Iterations, the derivatives of their answers, and how they ended."""
