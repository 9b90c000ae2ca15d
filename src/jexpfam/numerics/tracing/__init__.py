"""Ways to run a function under JAX's transformations."""
