"""Learning `p ∝ exp f_θ(x)` from the difference between the data and Markov chains."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jexpfam.core._sampling import as_key
from jexpfam.core.inputs._ranges import require_size
from jexpfam.core.inputs._rows import as_rows
from jexpfam.numerics.tracing._static import bind
from jexpfam.optim._train import TrainResult, train
from jexpfam.optim._transformation import require_arguments

LogDensity = Callable[[Any, Any], Array]
Kernel = Callable[[Array, Any, Any], Any]


def contrastive_loss(log_density: LogDensity, params: Any, data: Any, samples: Any) -> Array:
    """`mean f_θ(samples) − mean f_θ(data)`, with the samples held fixed.

    For samples from the model its gradient is that of the mean log-loss. Its value is no
    likelihood, and near a fit it hovers around zero.

    Args:
        log_density: `f_θ`, from `(params, x)` to a scalar, for one example and up to a constant.
        params: `θ`, any pytree.
        data: Observations along the first axis.
        samples: Draws from the model along the first axis, in any number.
    """
    values = jax.vmap(log_density, (None, 0))
    of_data = values(params, as_rows("data", data))
    if of_data.ndim != 1:
        raise ValueError(
            f"`log_density` must return a scalar for one example, not shape {of_data.shape[1:]}."
        )
    of_samples = values(params, jax.lax.stop_gradient(as_rows("samples", samples)))
    return jnp.mean(of_samples) - jnp.mean(of_data)


def log_likelihood_gradient(log_density: LogDensity, params: Any, data: Any, samples: Any) -> Any:
    """`E_data[∇θ f] − E_model[∇θ f]`, shaped like `params`, with `samples` for the model.

    The arguments are those of `contrastive_loss`. This gradient points uphill.

    Examples:
        >>> from jexpfam import energy
        >>> float(energy.log_likelihood_gradient(lambda w, x: w * x, 0.0, [1.0, 1.0], [0.0, 1.0]))
        0.5
    """
    return jax.grad(lambda params: -contrastive_loss(log_density, params, data, samples))(params)


def run_chains(key: Array, kernel: Kernel, params: Any, chains: Any, num_steps: int = 1) -> Any:
    """Advance independent Markov chains, and return their states in the shape of `chains`.

    Args:
        key: A PRNG key.
        kernel: From `(key, params, x)` to the next `x`, for one chain.
        params: What `kernel` takes.
        chains: The states along the first axis. They keep their dtype, which must hold what
            `kernel` returns.
        num_steps: How often to apply `kernel`.
    """
    num_steps = require_size("num_steps", num_steps)
    return _run_chains(kernel, num_steps, as_key(key), params, as_rows("chains", chains))


def fit(
    key: Array,
    log_density: LogDensity,
    kernel: Kernel,
    params: Any,
    data: Any,
    optimizer: optax.GradientTransformation,
    *,
    batch_size: int,
    num_epochs: int,
    num_steps: int = 1,
    persistent: bool = True,
    chains: Any = None,
    progress: bool = False,
    opt_state: optax.OptState | None = None,
) -> TrainResult:
    """Maximise the likelihood of `p ∝ exp f_θ(x)` by its stochastic gradient.

    Args:
        key: A PRNG key.
        log_density: `f_θ`, from `(params, x)` to a scalar, for one example and up to a constant.
        kernel: From `(key, params, x)` to the next `x`. It must leave `p` invariant.
        params: The initial `θ`, any pytree.
        data: Observations along the first axis.
        optimizer: Any optax optimizer. With a decaying rate the fit settles.
        batch_size: Rows in a batch.
        num_epochs: Passes over the data.
        num_steps: How often `kernel` is applied before each update.
        persistent: Whether the chains go on from update to update. Otherwise they start at each
            batch, which is contrastive divergence: less noisy, but biased.
        chains: Where persistent chains start. The default is `batch_size` random rows of `data`.
        progress: Whether to show a tqdm bar.
        opt_state: The `opt_state` of an earlier result, to go on from there.

    Returns:
        The result of `optim.train`, whose `losses` are the `contrastive_loss` and whose `state`
        holds the persistent chains.
    """
    require_arguments("log_density", log_density, "params", "x")
    require_arguments("kernel", kernel, "key", "params", "x")
    if chains is not None and not persistent:
        raise ValueError("`chains` need `persistent=True`; otherwise they start at each batch.")
    data, (chain_key, train_key) = as_rows("data", data), jax.random.split(as_key(key))
    if persistent and chains is None:
        chains = _random_rows(chain_key, data, require_size("batch_size", batch_size))
    loss_fn = bind(
        _loss,
        log_density=log_density,
        kernel=kernel,
        num_steps=require_size("num_steps", num_steps),
    )
    return train(
        train_key,
        loss_fn,
        params,
        data,
        optimizer,
        batch_size=batch_size,
        num_epochs=num_epochs,
        progress=progress,
        opt_state=opt_state,
        state=None if chains is None else as_rows("chains", chains),
    )


def step_chains(key: Array, kernel: Kernel, params: Any, chains: Any) -> Any:
    """Apply `kernel` once to each chain, with its own key."""

    def keep_dtype(new: Array, old: Array) -> Array:
        is_rounded = jnp.issubdtype(new.dtype, jnp.inexact) > jnp.issubdtype(old.dtype, jnp.inexact)
        if new.shape != old.shape or is_rounded:
            raise ValueError(
                f"`kernel` must return a state like the one it takes, but it turns {old.dtype}"
                f"{list(old.shape[1:])} into {new.dtype}{list(new.shape[1:])}. If the states are "
                "floats, pass the data and the chains as floats."
            )
        return new.astype(old.dtype)

    keys = jax.random.split(key, len(jax.tree.leaves(chains)[0]))
    return jax.tree.map(keep_dtype, jax.vmap(kernel, (0, None, 0))(keys, params, chains), chains)


@jax.jit(static_argnums=(0, 1))
def _run_chains(kernel: Kernel, num_steps: int, key: Array, params: Any, chains: Any) -> Any:
    def step(chains: Any, key: Array) -> tuple[Any, None]:
        return step_chains(key, kernel, params, chains), None

    return jax.lax.scan(step, chains, jax.random.split(key, num_steps))[0]


@jax.jit(static_argnums=2)
def _random_rows(key: Array, data: Any, count: int) -> Any:
    def take(rows: Array) -> Array:
        index = jax.random.randint(key, (count,), 0, len(rows), jnp.int32)
        sharding = jax.typeof(rows).sharding
        whole = sharding.update(spec=jax.P()) if sharding.mesh.explicit_axes else None
        return rows.at[index].get(out_sharding=whole)

    return jax.tree.map(take, data)


def _loss(
    params: Any,
    batch: Any,
    key: Array,
    chains: Any = None,
    *,
    log_density: LogDensity,
    kernel: Kernel,
    num_steps: int,
) -> Any:
    start = batch if chains is None else chains
    samples = _run_chains(kernel, num_steps, key, jax.lax.stop_gradient(params), start)
    loss = contrastive_loss(log_density, params, batch, samples)
    return loss if chains is None else (loss, samples)
