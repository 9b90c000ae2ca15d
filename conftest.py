"""Tests and doctests run with x64 on; float32 is tested by passing float32 arrays."""

import jax

jax.config.update("jax_enable_x64", True)
