import jax
import pytest


@pytest.fixture(autouse=True)
def compile_quickly():
    """These programs are small and run once, so optimising them would take most of the time."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
