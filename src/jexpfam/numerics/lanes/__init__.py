"""`vmap` for NumPy: many small problems run through code that is written for one."""
