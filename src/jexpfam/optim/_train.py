"""The minibatch training loop, compiled whole."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import PartitionSpec

from jexpfam.core._sampling import as_key, key_first
from jexpfam.core.inputs._ranges import require_size
from jexpfam.core.inputs._rows import as_rows
from jexpfam.numerics._arrays import float_dtype
from jexpfam.numerics.saving._format import saved
from jexpfam.numerics.solvers._status import (
    HasStatus,
    Status,
    describe_status,
    first_status,
    report,
)
from jexpfam.numerics.tracing._jax_version import is_concrete
from jexpfam.numerics.tracing._lanes import largest_in_any_lane
from jexpfam.numerics.tracing._sharding import is_sharded, with_auto_axes
from jexpfam.numerics.tracing._static import pytree
from jexpfam.optim import _progress
from jexpfam.optim._models import Frozen, split_model
from jexpfam.optim._transformation import holds, require_arguments, with_extra_args

# Training has failed if it ends on a whole epoch of skipped batches, and at least so many.
_LEAST_SKIPPED = 10


@saved("optim.TrainResult")
@pytree
class TrainResult(HasStatus):
    """Where training ended.

    Attributes:
        params: The last parameters whose loss was finite, or the initial ones if there were none.
        opt_state: The optimizer's state that belongs to `params`.
        state: The loss function's own state, or `None`.
        losses: The loss of each batch before its step, `(num_epochs · batches per epoch,)`. After
            a stop the entries are NaN.
        epoch_losses: Their mean over the rows of each epoch that were not skipped, `(num_epochs,)`.
        status: `CONVERGED` if every epoch ran, which is no claim of an optimum, or `NON_FINITE`.
        num_steps: How many updates `params` have had.
    """

    params: Any
    opt_state: Any
    state: Any
    losses: Array
    epoch_losses: Array
    status: Array
    num_steps: Array

    def __repr__(self) -> str:
        losses = self.epoch_losses
        last = losses[..., -1] if isinstance(losses, Array | np.ndarray) else losses
        return (
            f"TrainResult(status={describe_status(self.status)}, num_steps={self.num_steps}, "
            f"last epoch's loss={last!s})"
        )


@key_first
def train(
    key: Array,
    loss_fn: Callable[..., Any],
    params: optax.Params,
    data: Any,
    optimizer: optax.GradientTransformation,
    *,
    batch_size: int,
    num_epochs: int,
    progress: bool = False,
    opt_state: optax.OptState | None = None,
    state: Any = None,
) -> TrainResult:
    """Minimise a loss over shuffled minibatches, in one compiled loop.

    Each epoch uses every row once; the last batch is smaller if need be. A loss or an update that
    is not finite stops the loop with status `NON_FINITE`, and outside `jit` with a warning, unless
    the optimizer skips that batch, as `optax.apply_if_finite` does. The final parameters are
    checked on one more batch. It works under `jit`, `grad` and `vmap`, and on rows sharded over a
    mesh. The same `loss_fn` and `optimizer` objects compile only once.

    The shuffle is uniform, except on a mesh: there rows are shuffled within `gcd(N, batch_size)`
    equal runs, and each batch draws equally from every run, so that rows stay on their devices.

    Args:
        key: Sets the order of the rows and the keys that `loss_fn` gets.
        loss_fn: From `(params, batch, key)` to a scalar, usually a mean over the rows of `batch`.
        params: Any pytree of real or complex numbers, or a whole equinox model. Of a model only
            the float arrays are trained, and the optimizer sees `None` for the rest, as after
            `eqx.filter`. For `optax.lookahead` the result has the slow ones, or both kinds if these
            are `LookaheadParams`.
        data: An array, or a pytree of arrays, with rows along the first axis. `batch` has the same
            structure. A data frame counts as one array; `dict(frame)` keeps its columns by name.
        optimizer: Any optax optimizer. Its `update` is offered the extra arguments `batch`,
            `value`, `grad` and `value_fn`. `optax.chain` withholds them from an `optax.MultiSteps`
            inside it, so put the chain inside the `MultiSteps`.
        batch_size: Rows in a batch; at most all of them are taken.
        num_epochs: Passes over the data.
        progress: Whether to show a tqdm bar. Without it the loop never calls the host.
        opt_state: The `opt_state` of an earlier result, to go on from there.
        state: A pytree to carry between steps, such as Markov chains or running averages. The
            loss function is then from `(params, batch, key, state)` to `(loss, state)`.

    Examples:
        >>> import jax, optax
        >>> from jexpfam import optim
        >>> def loss_fn(centre, batch, key):
        ...     return ((batch - centre) ** 2).mean() / 2
        >>> key, data, sgd = jax.random.key(0), [1.0, 2.0, 6.0], optax.sgd(1.0)
        >>> result = optim.train(key, loss_fn, 0.0, data, sgd, batch_size=3, num_epochs=2)
        >>> float(result.params), result.losses.shape
        (3.0, (2,))
    """
    if not callable(loss_fn):
        raise TypeError(
            "`loss_fn` must be a function of `(params, batch, key)`. The arguments of `train` are "
            "`(key, loss_fn, params, data, optimizer)`."
        )
    require_arguments(
        "loss_fn", loss_fn, "params", "batch", "key", *["state"] * (state is not None)
    )
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"`optimizer` must be an optax optimizer, such as `optax.sgd(0.1)`, not {optimizer!r}."
        )
    data = as_rows("data", data)
    num_rows = len(jax.tree.leaves(data)[0])
    batch_size = min(require_size("batch_size", batch_size), num_rows)
    plan = _Plan(loss_fn, optimizer, num_rows, batch_size, require_size("num_epochs", num_epochs))
    trained, frozen = split_model(params)
    opt_state = optimizer.init(trained) if opt_state is None else opt_state
    needs_pair = holds(opt_state, optax.LookaheadState) and not _is_pair(params)
    if needs_pair:
        trained, frozen = split_model(optax.LookaheadParams.init_synced(params))
    ticket = next(_progress.tickets) if progress else None
    result = _train(plan, as_key(key), _Snapshot(trained, opt_state, state), frozen, data, ticket)
    params = frozen.around(result.params)
    result = dataclasses.replace(result, params=params.slow if needs_pair else params)
    if is_concrete(result.status):
        if progress:
            jax.effects_barrier()
        advice = (
            f"A loss or an update was not finite, and the result holds the last good parameters, "
            f"after {result.num_steps} steps. Check the data and the starting point, lower the "
            "learning rate, or end the optimizer's chain with `keep_in_domain`."
        )
        report(result.status, "train", {Status.NON_FINITE: advice})
    return result


def _is_pair(params: Any) -> bool:
    return isinstance(params, optax.LookaheadParams)


def _fast(params: Any) -> Any:
    """The parameters at which gradients are taken."""
    return params.fast if _is_pair(params) else params


class _Plan(NamedTuple):
    loss_fn: Callable[..., Any]
    optimizer: optax.GradientTransformation
    num_rows: int
    batch_size: int
    num_epochs: int


class _Snapshot(NamedTuple):
    params: Any
    opt_state: Any
    state: Any
    num_steps: Any = np.int32(0)


class _Carry(NamedTuple):
    point: _Snapshot
    good: _Snapshot  # the last point whose loss was seen to be finite
    running: Array
    num_skipped: Array  # in a row, up to now


@jax.jit(static_argnums=0)
def _train(
    plan: _Plan, key: Array, start: _Snapshot, frozen: Frozen, data: Any, ticket: Array | None
) -> TrainResult:
    loss_fn = plan.loss_fn
    plan = plan._replace(loss_fn=lambda params, *rest: loss_fn(_fast(frozen.around(params)), *rest))
    kept, whole = jax.tree.map(lambda leaf: jax.typeof(leaf).sharding.spec, start), PartitionSpec()
    loop = with_auto_axes(functools.partial(_loop, plan), (kept, whole, whole, whole))
    end, losses, epoch_losses, status = loop(key, start, data, ticket)
    return TrainResult(
        end.params, end.opt_state, end.state, losses.ravel(), epoch_losses, status, end.num_steps
    )


def _loop(
    plan: _Plan, key: Array, start: _Snapshot, data: Any, ticket: Array | None
) -> tuple[_Snapshot, Array, Array, Array]:
    num_whole, remainder = divmod(plan.num_rows, plan.batch_size)
    sizes = [plan.batch_size] * num_whole + [remainder] * (remainder > 0)
    total = plan.num_epochs * len(sizes)
    dtype = float_dtype(*jax.tree.leaves(start.params))
    runs = _unshuffled_order(data, plan.num_rows, plan.batch_size)
    order_key, loss_key = jax.random.split(key)

    def run_epoch(carry: _Carry, epoch: Array) -> tuple[_Carry, Array]:
        order = jax.random.permutation(
            jax.random.fold_in(order_key, epoch), runs, axis=1, independent=True
        )

        def run_step(size: int, carry: _Carry, step: Array | int) -> tuple[_Carry, Array]:
            count = epoch * len(sizes) + step
            batch = _take_batch(data, order, step, plan.batch_size, size)
            carry, loss = _step(plan, carry, batch, jax.random.fold_in(loss_key, count))
            if ticket is not None:
                done = largest_in_any_lane(carry.point.num_steps)
                _progress.advance(ticket, done, total, loss)
            return carry, loss.astype(dtype)

        steps = jnp.arange(num_whole, dtype=jnp.int32)
        carry, losses = jax.lax.scan(functools.partial(run_step, plan.batch_size), carry, steps)
        if remainder:
            carry, loss = run_step(remainder, carry, num_whole)
            losses = jnp.append(losses, loss)
        return carry, losses

    def skip_epoch(carry: _Carry, _: Array) -> tuple[_Carry, Array]:
        return carry, jnp.full(len(sizes), jnp.nan, dtype)

    def epoch_unless_stopped(carry: _Carry, epoch: Array) -> tuple[_Carry, Array]:
        # One flag for all lanes of a `vmap`, which would otherwise copy the data for each lane.
        running = largest_in_any_lane(carry.running)
        return jax.lax.cond(running, run_epoch, skip_epoch, carry, epoch)

    start = jax.tree.map(lambda leaf: leaf.astype(leaf.dtype), start)  # drops weak types
    epochs = jnp.arange(plan.num_epochs, dtype=jnp.int32)
    carry, losses = jax.lax.scan(
        epoch_unless_stopped, _Carry(start, start, jnp.bool_(True), jnp.int32(0)), epochs
    )

    batch = _take_batch(data, runs, 0, plan.batch_size, plan.batch_size)
    last_key = jax.random.fold_in(loss_key, total)
    loss, _ = _evaluate(plan, carry.point.params, batch, last_key, carry.point.state)
    is_sound = carry.running & jnp.isfinite(loss)
    end = _select(is_sound, carry.point, carry.good)
    # Before the loop stops, a loss that is not finite is that of a skipped batch.
    steps = np.arange(total, dtype=np.int32).reshape(-1, len(sizes))
    is_skipped = ~jnp.isfinite(losses) & (steps < carry.point.num_steps - start.num_steps)
    rows = jnp.where(is_skipped, 0, np.array([sizes], dtype))
    epoch_losses = jnp.sum(jnp.where(is_skipped, 0, losses) * rows, axis=1) / jnp.sum(rows, axis=1)
    is_stuck = carry.num_skipped >= min(total, max(len(sizes), _LEAST_SKIPPED))
    finished = (is_sound | (carry.running & jnp.any(is_skipped))) & ~is_stuck
    if ticket is not None:
        _progress.finish(ticket, carry.point.num_steps, total, epoch_losses[-1])
    return end, losses, epoch_losses, first_status((~finished, Status.NON_FINITE))


def _step(plan: _Plan, carry: _Carry, batch: Any, key: Array) -> tuple[_Carry, Array]:
    point = carry.point

    def evaluate(params: Any, batch: Any = batch) -> tuple[Array, Any]:
        return _evaluate(plan, params, batch, key, point.state)

    def descent(params: Any) -> tuple[tuple[Array, Any], Any]:
        # JAX's gradient of a complex parameter is the conjugate of the direction of ascent.
        found, gradient = jax.value_and_grad(evaluate, has_aux=True)(params)
        return found, jax.tree.map(jnp.conj, _fast(gradient))

    (loss, state), gradient = descent(point.params)
    extras = {
        "batch": batch,
        "value": loss,
        "grad": gradient,
        # A line search refuses any extra argument that this function does not name.
        "value_fn": lambda params, batch=batch: evaluate(params, batch)[0],
    }
    if holds(point.opt_state, optax.contrib.SAMState):  # which refuses all others
        extras = {"grad_fn": lambda params, _: descent(params)[1]}
    update = with_extra_args(plan.optimizer).update
    updates, opt_state = update(gradient, point.opt_state, point.params, **extras)
    is_skipped = ~_all(jnp.isfinite, gradient) & _all(jnp.logical_not, updates)
    state = _select(is_skipped, point.state, state)
    moved = _Snapshot(
        optax.apply_updates(point.params, updates), opt_state, state, point.num_steps + 1
    )
    is_good = carry.running & jnp.isfinite(loss)
    running = (is_good & _all(jnp.isfinite, updates)) | (carry.running & is_skipped)
    points = _select(running, moved, point), _select(is_good, point, carry.good)
    after = _Carry(*points, running, jnp.where(is_skipped, carry.num_skipped + 1, 0))
    return after, jnp.where(carry.running, loss, jnp.nan)


def _all(test: Callable[[Array], Array], tree: Any) -> Array:
    """Whether every entry of every leaf passes."""
    return functools.reduce(
        jnp.logical_and, (jnp.all(test(v)) for v in jax.tree.leaves(tree)), jnp.bool_(True)
    )


def _evaluate(plan: _Plan, params: Any, batch: Any, key: Array, state: Any) -> tuple[Array, Any]:
    if state is None:
        loss = plan.loss_fn(params, batch, key)
    else:
        loss, state = plan.loss_fn(params, batch, key, state)
    if isinstance(loss, tuple) or jnp.shape(loss) != ():
        raise ValueError(
            f"`loss_fn` must return a scalar, not shape {jax.tree.map(jnp.shape, loss)}. "
            "Take the mean over the batch, and check that no column of shape (N, 1) has broadcast "
            "against a vector."
        )
    return loss, state


def _select(condition: Array, new: Any, old: Any) -> Any:
    """Choose a point, in the dtypes of the old one."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b).astype(b.dtype), new, old)


def _unshuffled_order(data: Any, num_rows: int, batch_size: int) -> Array:
    """Positions to shuffle, `(num_runs, length)`, within equal runs of consecutive rows.

    Unsharded data are one run. Data on a mesh are `gcd(num_rows, batch_size)` runs, and a batch
    takes equally from each. A device then draws from its own rows, however many devices there are.
    """
    on_mesh = any(map(is_sharded, jax.tree.leaves(data)))
    num_runs = math.gcd(num_rows, batch_size) if on_mesh else 1
    length = num_rows // num_runs
    return jnp.broadcast_to(jnp.arange(length, dtype=jnp.int32), (num_runs, length))


def _take_batch(data: Any, order: Array, step: Array | int, batch_size: int, size: int) -> Any:
    """The first `size` rows of batch number `step`."""
    num_runs, length = order.shape
    if size == order.size:
        return data
    start = step * (batch_size // num_runs)
    positions = jax.lax.dynamic_slice_in_dim(order, start, size // num_runs, axis=1)

    def take(rows: Array) -> Array:
        num_devices = jax.typeof(rows).sharding.mesh.size
        if num_devices > 1 and num_runs % num_devices == 0:
            runs = rows.reshape(num_runs, length, *rows.shape[1:])
            return jax.vmap(_pick)(runs, positions).reshape(size, *rows.shape[1:])
        offsets = length * jnp.arange(num_runs, dtype=positions.dtype)
        return _pick(rows, (offsets[:, None] + positions).reshape(-1))

    return jax.tree.map(take, data)


def _pick(rows: Array, index: Array) -> Array:
    return rows.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
