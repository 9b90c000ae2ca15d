"""The check of a declaration: from the facts about each member to a verdict in words."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jexpfam.core._family import Family, require_family
from jexpfam.numerics._arrays import Data, as_numbers, leading_shape
from jexpfam.numerics.saving._format import saved
from jexpfam.numerics.tracing._double import estimated
from jexpfam.testing._facts import NUM_DRAWS, Facts, blame, gather_facts

_STANDARD_ERRORS = 6.0
# The standard error of a sample variance is itself uncertain, so this fraction is allowed on top.
_VARIANCE_SLACK = 0.1
# Moments of x reach into tails that the integral has cut, so their tolerance is this much wider.
_MOMENT_SLACK = 100


@saved("testing.CheckReport")
@dataclasses.dataclass(frozen=True)
class CheckReport:
    """What `check_family` confirmed, and what it could not check and why."""

    passed: tuple[str, ...]
    skipped: tuple[str, ...]

    def __repr__(self) -> str:
        lines = [f"Passed: {', '.join(self.passed)}."]
        return "\n".join(lines + [f"Not checked: {reason}." for reason in self.skipped])


def check_family(family: Family, eta: Data) -> CheckReport:
    """Check a declaration at some natural parameters, and say what is wrong with it.

    The functions must be traceable and give the right shapes, and `A` must be finite and convex.
    Where the support can be summed or integrated, `A` and two of its derivatives must match that
    integral. Seeded draws of the sampler must have the moments that `A` gives. Closed forms must
    agree with all of these, a frame must move the member and its statistic alike, and standard
    and unconstrained parameters must lead back to the same distribution.

    Args:
        family: The family.
        eta: Finite natural parameters of typical members, `batch + param_shape`. The checks
            run in float64, with a tolerance of about 1e-6.

    Returns:
        The checks that passed, and those that the declaration does not allow.

    Raises:
        AssertionError: For the first fault found, with the likely cause.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jexpfam as jef
        >>> family = jef.Family(lambda x: x, lambda x: 0.0, lambda eta: jnp.log(-eta))
        >>> jef.testing.check_family(family, -2.0)
        Traceback (most recent call last):
        AssertionError: ... `log_partition` is not convex: ...
    """
    require_family(family)
    eta = as_numbers("eta", eta)
    with blame("The three functions are not traceable, or give a wrong shape"):
        shape = family.param_shape
    with blame("`eta` does not have the shape of the sufficient statistic"):
        leading_shape("eta", eta, shape)
    if not np.size(eta) or not np.isfinite(eta).all():
        raise ValueError(f"`eta` must hold finite parameters to check at, but it is {eta}.")
    facts = estimated(gather_facts, family, eta, like=eta)
    passed: list[str] = []
    skipped: list[str] = []
    for index in np.ndindex(facts["inside"].shape):
        member = jax.tree.map(lambda value, index=index: value[index], facts)
        with np.errstate(all="ignore"):
            _Judge(family, member, passed, skipped).run()
    return CheckReport(tuple(dict.fromkeys(passed)), tuple(dict.fromkeys(skipped)))


def _show(value: Any) -> str:
    return np.array2string(np.squeeze(value), precision=7, threshold=12).replace("\n", "")


class _Judge:
    """Raises at the first fault, and otherwise adds to the lists of passed and skipped checks."""

    def __init__(self, family: Family, facts: Facts, passed: list[str], skipped: list[str]) -> None:
        self.family, self.facts, self.passed, self.skipped = family, facts, passed, skipped
        self.eta = facts["eta"].reshape(-1)
        self.value, self.mu, self.fisher = facts["declared"]
        self.deviations = np.sqrt(np.abs(np.diagonal(self.fisher)))
        self.eps = float(np.finfo(self.eta.dtype).eps)
        self.tolerance = 1e-6 if self.eps < 1e-10 else 1e-2
        # How far rounding alone may move a log density.
        self.rounding = 64 * self.eps * (abs(self.value) + np.abs(self.eta) @ np.abs(self.mu))

    def run(self) -> None:
        self.passed += ["shapes", "tracing"]
        self._convexity()
        self._normalization()
        self._inverses()
        self._formulas_of_partition()
        self._frame()
        for name, check in (("log_prob", self._density), ("inner_product", self._inner_product)):
            if getattr(self.family.closed_forms, name) is None:
                continue
            if "points" in self.facts:
                check()
            else:
                self.skipped.append(f"`closed_forms.{name}`, which takes a support or a sampler")
        self._sampler()
        for name in ("entropy", "mean", "variance"):
            if name in self.facts["closed"]:
                self._moment(name)

    def _require(self, holds: Any, fault: str) -> None:
        if not np.all(holds):
            raise AssertionError(f"{self.family} at η = {_show(self.eta)}: {fault}")

    def _close(self, found: Any, expected: Any, scale: Any) -> bool:
        allowed = (self.tolerance + self.rounding) * scale + 64 * self.eps * np.abs(expected)
        return bool(np.all(np.abs(found - expected) <= allowed))

    def _convexity(self) -> None:
        self._require(self.facts["inside"], "`domain` is false there. Check at a valid η.")
        self._require(
            np.isfinite(self.value),
            f"`log_partition` is {self.value}, so η is outside the domain. If it should be inside, "
            "check the signs in `log_partition`.",
        )
        self._require(
            np.isfinite(self.mu).all() and np.isfinite(self.fisher).all(),
            "the derivatives of `log_partition` are not finite. A `jnp.where` may be hiding a NaN "
            "in the branch that it does not take.",
        )
        scale = np.where(self.deviations > 0, self.deviations, 1)
        curvatures = np.linalg.eigvalsh(self.fisher / np.outer(scale, scale))
        hint = " Its sign is probably wrong." if curvatures[-1] <= self.tolerance else ""
        self._require(
            curvatures[0] >= -self.tolerance,
            f"`log_partition` is not convex: its Hessian is {_show(self.fisher)}.{hint}",
        )
        self._require(
            self.facts.get("hint_inside", True), "`interior_point` is outside the domain."
        )
        self.passed.append("convexity")

    def _normalization(self) -> None:
        if "integrated" not in self.facts:
            reason = "names no support"
            if self.family.support is not None:
                reason = "has a support that cannot be summed or integrated"
            self.skipped.append(f"normalisation, since the family {reason}")
            return
        value, mu, fisher = self.facts["integrated"]["partition"]
        self._require(
            self.facts["integrated"]["decays"],
            "exp(η·s(x) + M(x)) has no finite integral over the support, but `log_partition` is "
            "finite. Check the signs of `sufficient_statistic` and `log_base_measure`, the "
            "support, and whether `domain` should exclude this η.",
        )
        if not np.isfinite(value):
            self.skipped.append("normalisation, since the integral could not be resolved")
            return
        deviations = np.sqrt(np.abs(np.diagonal(fisher)))
        hint = " A sign is probably wrong." if self._close(-self.mu, mu, deviations) else ""
        self._require(
            self._close(self.mu, mu, deviations),
            "`log_partition` does not normalise the density: its gradient is "
            f"{_show(self.mu)}, but the mean of `sufficient_statistic` is {_show(mu)}.{hint}",
        )
        self._require(
            self._close(self.fisher, fisher, 10 * np.outer(deviations, deviations)),
            "`log_partition` does not normalise the density: its Hessian is "
            f"{_show(self.fisher)}, but the statistic's covariance is {_show(fisher)}.",
        )
        self._require(
            self._close(self.value, value, 1),
            f"the density is not normalised: its total is {np.exp(value - self.value):.7g}. The "
            f"derivatives are right, so a constant is off: add {value - self.value:.7g} to "
            "`log_partition`, or subtract it from `log_base_measure`.",
        )
        self.passed.append("normalisation")

    def _is_same_member(self, eta: np.ndarray) -> bool:
        """Distance in the Fisher metric, which ignores shifts that change no distribution."""
        gap = eta.reshape(-1) - self.eta
        rounding = 64 * self.eps * (np.abs(gap) @ self.deviations) ** 2
        return bool(gap @ self.fisher @ gap <= (self.tolerance + self.rounding) ** 2 + rounding)

    def _inverses(self) -> None:
        if "from_mean" in self.facts["closed"]:
            eta = self.facts["closed"]["from_mean"]
            self._require(
                self._is_same_member(eta),
                f"`closed_forms.from_mean` does not invert the mean map: it gives {_show(eta)}.",
            )
            self.passed.append("from_mean")
        for trip in self.facts["standard"]:
            self._require(
                self._is_same_member(trip["eta"]),
                f"the round trip through the `standard` parameters ends at {_show(trip['eta'])}.",
            )
            for name, allowed in trip["in_range"].items():
                self._require(allowed, f"the `standard` parameter `{name}` is out of its range.")
            self.passed.append("standard parameters")
        if (free := self.facts.get("unconstrained")) is not None:
            self._require(
                free["inside"],
                f"`unconstrained` takes {_show(free['probes'][np.argmin(free['inside'])])} to a "
                "point outside the domain.",
            )
            self._require(
                self._is_same_member(free["eta"]),
                f"the round trip through `unconstrained` ends at {_show(free['eta'])}.",
            )
            self.passed.append("unconstrained")

    def _formulas_of_partition(self) -> None:
        formulas = self.facts["formulas"]
        if "in_domain" in formulas:
            points, found, expected = formulas["in_domain"]
            first = np.argmax(found != expected)
            self._require(
                found == expected,
                f"`closed_forms.in_domain` is {found[first]} at {_show(points[first])}, against "
                "`log_partition` and `domain`.",
            )
        if "kl_divergence" in formulas:
            found, other, at_other = formulas["kl_divergence"]
            expected = at_other - self.value - (other.reshape(-1) - self.eta) @ self.mu
            self._require(
                abs(found - expected)
                <= self.tolerance * abs(expected) + self.rounding + 64 * self.eps,
                f"`closed_forms.kl_divergence` is {found:.7g} towards {_show(other)}, but "
                f"`log_partition` gives {expected:.7g}.",
            )
        if "solve_fisher" in formulas:
            solutions, dampings, vector = formulas["solve_fisher"]
            for solution, damping in zip(solutions, dampings, strict=True):
                image = self.fisher @ solution + damping * solution
                size = np.abs(self.fisher) @ np.abs(solution) + np.abs(vector)
                self._require(
                    self._close(image, vector, size),
                    f"`closed_forms.solve_fisher` does not solve the system at a damping of "
                    f"{damping}: the product is {_show(image)} in place of {_show(vector)}.",
                )
        self.passed += formulas

    def _frame(self) -> None:
        if (frame := self.facts.get("frame")) is None:
            return
        self._require(
            self._close(
                frame["fisher"], self.fisher, 10 * np.outer(self.deviations, self.deviations)
            ),
            "`frame.shift` changes the Fisher information, so it is not a move of the observation.",
        )
        self._require(
            self._is_same_member(frame["back"]), "`frame.shift` by −c does not undo that by c."
        )
        self._require(
            np.abs(frame["left"]) <= frame["size"] / 2 + self.tolerance,
            f"`frame.centre` is still {_show(frame['left'])} for the member that it has centred. "
            "Check the sign in `frame.shift`, which gives the parameters of x − c.",
        )
        if "points" in self.facts:
            # If the shift maps η by the Jacobian J, then `s(x) − μ` is `Jᵀ` times its moved form.
            points = self.facts["points"]
            gaps, expected = points["moved"] - frame["mean"], points["s"] - self.mu
            usable = np.isfinite(expected).all(axis=1)
            size = np.abs(gaps) @ np.abs(frame["jacobian"]) + np.abs(points["s"]) + self.deviations
            self._require(
                self._close((gaps @ frame["jacobian"])[usable], expected[usable], size[usable]),
                "`frame.shift` does not give the parameters of the moved observation. If the "
                "location is not one of x itself, give `frame.statistic`.",
            )
        else:
            self.skipped.append("the frame's statistic, which takes a support or a sampler")
        self.passed.append("frame")

    def _inner_product(self) -> None:
        points = self.facts["points"]
        usable = np.isfinite(points["s"])
        self._require(
            self._close(points["implied"][usable], points["s"][usable], 1),
            "the gradient of `closed_forms.inner_product` is not the sufficient statistic.",
        )
        self.passed.append("inner_product")

    def _log_probs(self) -> tuple[np.ndarray, np.ndarray]:
        """The log density at the points by the three functions, and the size of its terms."""
        points = self.facts["points"]
        size = np.abs(points["s"]) @ np.abs(self.eta) + np.abs(points["M"])
        return points["s"] @ self.eta + points["M"] - self.value, size

    def _density(self) -> None:
        (expected, size), points = self._log_probs(), self.facts["points"]
        allowed = self.tolerance + self.rounding + 64 * self.eps * size
        wrong = np.isfinite(expected) & ~(np.abs(points["log_prob"] - expected) <= allowed)
        wrong &= points["on_support"]
        first = np.argmax(wrong)
        self._require(
            ~wrong,
            f"`closed_forms.log_prob` is {points['log_prob'][first]:.7g} at "
            f"x = {_show(points['x'][first])}, but the three functions give {expected[first]:.7g}.",
        )
        self.passed.append("log_prob")

    def _sampler(self) -> None:
        if self.family.sampler is None:
            if "integrated" not in self.facts:
                self.skipped.append("the moments of the statistic, which take a support or sampler")
            return
        points = self.facts["points"]
        valid = points["on_support"] & ~np.isnan(points["s"]).any(axis=1)
        stray = _show(points["x"][np.argmin(valid)])
        self._require(valid, f"`sampler` drew {stray}, which is off the support.")
        if not np.isfinite(points["s"]).all():
            self.skipped.append("`sampler`, since some draws round to an end of the support")
            return
        self._require(
            self._is_mean(points["s"], self.mu, self.deviations**2),
            f"`sampler` disagrees with `log_partition`: the mean statistic of {NUM_DRAWS} draws is "
            f"{_show(points['s'].mean(axis=0))}, but the gradient is {_show(self.mu)}.",
        )
        self._require(
            self._is_variance(points["s"], self.deviations**2),
            f"`sampler` disagrees with `log_partition`: the statistic's variance in the draws is "
            f"{_show(points['s'].var(axis=0))}, but should be {_show(self.deviations**2)}.",
        )
        integrals = self.facts.get("integrated", {})
        if np.isfinite(integrals.get("variance", np.nan)).all():
            self._require(
                self._is_mean(points["x"], integrals["mean"], integrals["variance"]),
                f"`sampler` disagrees with the density: its draws have the mean "
                f"{_show(points['x'].mean(axis=0))} in place of {_show(integrals['mean'])}.",
            )
        self.passed.append("sampler")

    def _is_mean(self, draws: np.ndarray, mean: Any, variance: Any = 0) -> bool:
        draws = draws.astype(np.result_type(draws, np.float64))
        error = np.sqrt(np.maximum(variance, draws.var(axis=0)) / NUM_DRAWS)
        allowed = _STANDARD_ERRORS * error + self.tolerance * 1e-3 * (1 + np.abs(mean))
        return bool(np.all(np.abs(draws.mean(axis=0) - mean) <= allowed))

    def _is_variance(self, draws: np.ndarray, variance: Any) -> bool:
        draws = draws.astype(np.result_type(draws, np.float64))
        squares = np.abs(draws - draws.mean(axis=0)) ** 2
        error = squares.std(axis=0) / np.sqrt(NUM_DRAWS)
        allowed = _STANDARD_ERRORS * error + _VARIANCE_SLACK * variance
        # If all draws are equal, other values may just be rare. The test of the mean covers that.
        constant = np.all(draws == draws[0], axis=0) & (variance < 0.01)
        return bool(np.all((np.abs(squares.mean(axis=0) - variance) <= allowed) | constant))

    def _moment(self, name: str) -> None:
        closed, integrals = self.facts["closed"], self.facts.get("integrated", {})
        found, field = closed[name], f"`closed_forms.{name}`"
        if self.facts["is_angle"] and name != "entropy":
            self.skipped.append(f"{field}, since that of an angle is circular")
        elif np.isfinite(expected := integrals.get(name, np.nan)).all():
            variance = integrals["variance"]
            scale = {"entropy": 1, "mean": np.sqrt(variance), "variance": variance}[name]
            slack = _MOMENT_SLACK if self.eps < 1e-10 else 1
            self._require(
                self._close(found, expected, slack * scale),
                f"{field} is {_show(found)}, but over the support it comes to {_show(expected)}.",
            )
            self.passed.append(name)
        elif name != "entropy" and (
            "integrated" in self.facts
            or not np.isfinite([found, closed.get("variance", found)]).all()
        ):
            self.skipped.append(f"{field}, since the tails are too heavy")
        elif "sampler" in self.passed:
            draws = -self._log_probs()[0] if name == "entropy" else self.facts["points"]["x"]
            agrees = self._is_mean if name != "variance" else self._is_variance
            estimate = draws.var(axis=0) if name == "variance" else draws.mean(axis=0)
            self._require(
                agrees(draws, found),
                f"{field} is {_show(found)}, but the draws of `sampler` give {_show(estimate)}.",
            )
            self.passed.append(name)
        else:
            self.skipped.append(f"{field}, which takes an integrable support or a sampler")
