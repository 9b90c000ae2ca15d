"""The sets on which observations lie, and sums and integrals over them."""
