"""Running an optimizer for some steps, for the tests of `jexpfam.optim`."""

import jax
import optax


def descend(optimizer, gradient_fn, params, num_steps, **extra):
    """Every iterate after `params`, stacked along a new first axis."""

    def step(carry, _):
        params, state = carry
        updates, state = optimizer.update(gradient_fn(params), state, params, **extra)
        params = optax.apply_updates(params, updates)
        return (params, state), params

    def run(params):
        return jax.lax.scan(step, (params, optimizer.init(params)), length=num_steps)[1]

    return jax.jit(run)(params)


def first_update(optimizer, gradient, params, **extra):
    return optimizer.update(gradient, optimizer.init(params), params, **extra)[0]
