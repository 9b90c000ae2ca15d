"""Natural gradient and mirror descent as optax transformations, and a training loop."""

from jexpfam.optim._guard import keep_in_domain
from jexpfam.optim._mirror_descent import (
    MirrorDescentState,
    exponentiated_gradient,
    mirror_descent,
)
from jexpfam.optim._natural_gradient import (
    InverseFisherState,
    model_natural_gradient,
    natural_gradient,
    scale_by_inverse_fisher,
)
from jexpfam.optim._train import TrainResult, train

__all__ = [
    "InverseFisherState",
    "MirrorDescentState",
    "TrainResult",
    "exponentiated_gradient",
    "keep_in_domain",
    "mirror_descent",
    "model_natural_gradient",
    "natural_gradient",
    "scale_by_inverse_fisher",
    "train",
]
