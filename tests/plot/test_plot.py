import importlib
import sys

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import stats

import jexpfam as jef
from jexpfam import families, glm, plot

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(100, 3)), columns=["dose", "age", "noise"])
Y = RNG.poisson(np.exp(1 + X @ [0.5, -0.3, 0.0]))


@pytest.fixture
def ax():
    return Figure().subplots()


def test_a_density_and_its_histogram_share_a_scale_even_when_cut_off(ax):
    x = np.random.default_rng(1).exponential(2.0, 300)
    assert plot.density(families.exponential(), -0.5, x, limits=(0, 3), ax=ax) is ax
    grid, values = ax.lines[0].get_data()
    assert_allclose(values, stats.expon(scale=2).pdf(grid))
    assert_allclose(sum(bar.get_width() * bar.get_height() for bar in ax.patches), np.mean(x <= 3))


def test_counts_get_a_bar_each_and_weights_count_as_rows(ax):
    plot.density(families.poisson(), np.log([1, 2]), [0, 2, np.nan], weights=[1, 3, 0], ax=ax)
    assert_allclose([bar.get_height() for bar in ax.patches], [0.25, 0, 0.75])
    assert_allclose(ax.lines[1].get_ydata(), stats.poisson(2).pmf([0, 1, 2]))


def test_components_add_up_to_the_mixture(ax):
    mixture = jef.mixture.Mixture(families.exponential(), [0.3, 0.7], [-1.0, -2.0])
    total, first, second = plot.mixture_density(mixture, limits=(0, 3), ax=ax).lines
    assert_allclose(first.get_ydata(), 0.3 * np.exp(-first.get_xdata()))
    assert_allclose(total.get_ydata(), first.get_ydata() + second.get_ydata())


def test_simplex_layers_share_one_triangle(ax):
    plot.simplex_contours(lambda p: p[2], levels=[0.5], ax=ax)
    plot.simplex_path(np.eye(3), labels="abc", ax=ax)
    assert [text.get_text() for text in ax.texts] == ["a", "b", "c"]
    assert_allclose(ax.lines[0].get_xydata(), [text.xy for text in ax.texts])
    assert_allclose(ax.collections[0].get_paths()[0].vertices[:, 1], np.sqrt(3) / 4)


def test_distributions_on_the_simplex(ax):
    plot.simplex_density(families.multinomial(2, 3), np.log([0.2, 0.3, 0.5]), ax=ax)
    dots = ax.collections[0]
    centre = np.asarray(dots.get_array()) @ np.asarray(dots.get_offsets())
    assert_allclose(centre, [0.3 + 0.5 / 2, 0.5 * np.sqrt(0.75)])
    family = families.dirichlet(3)
    plot.simplex_density(family, jef.from_standard(family, concentration=[2.0, 2.0, 2.0]), ax=ax)
    assert_allclose(ax.collections[1].levels[-1], stats.dirichlet([2] * 3).pdf([1 / 3] * 3))


def test_coefficients_and_diagnostics_show_the_numbers_of_statsmodels(ax):
    fit = glm.fit(glm.poisson(), X, Y)
    expected = sm.GLM(Y, sm.add_constant(X), sm.families.Poisson()).fit(tol=1e-12)
    plot.coefficients(fit, 0.9, ax=ax)
    assert [label.get_text() for label in ax.get_yticklabels()] == list(X)
    bars = np.array(ax.collections[0].get_segments())[..., 0]
    assert_allclose(bars, expected.conf_int(0.1)[1:], rtol=1e-6)

    axes, influence = plot.diagnostics(fit, X, Y), expected.get_influence()
    plt.close(axes[0, 0].figure)
    assert_allclose(axes[0, 0].lines[0].get_data(), [expected.mu, expected.resid_deviance], 1e-6)
    wanted = influence.hat_matrix_diag, influence.resid_studentized
    assert_allclose(axes[1, 1].lines[0].get_data(), wanted, rtol=1e-6)
    assert axes[1, 1].texts[0].get_text() == str(np.argmax(influence.cooks_distance[0]))


def test_penalty_path(ax):
    path = glm.fit_path(glm.poisson(), X, Y, num_penalties=10, folds=2)
    lines = {line.get_label(): line for line in plot.penalty_path(path, ax=ax).lines}
    assert list(lines)[:3] == ["dose", "age", "noise"]
    assert_allclose(lines["age"].get_data(), [path.penalties, path.coef[:, 1]])
    assert lines["least CV deviance"].get_xdata()[0] == path.best_penalty


def test_refusals(ax):
    with pytest.raises(ValueError, match="simplex_density"):
        plot.density(families.dirichlet(3), [1.0, 1.0, 1.0], ax=ax)
    with pytest.raises(ValueError, match="outside the domain"):
        plot.density(families.exponential(), 1.0, ax=ax)
    with pytest.raises(TypeError, match="mixture_density"):
        plot.density(jef.mixture.Mixture(families.poisson(), [0.5, 0.5], [0.0, 1.0]), [1], ax=ax)
    with pytest.raises(ValueError, match="pass `x` or `limits`"):
        plot.density(jef.Family(lambda x: x, lambda x: 0.0, jnp.exp), 1.0, ax=ax)
    with pytest.raises(ValueError, match="sum of 1"):
        plot.simplex_path([[1.0, 1.0, 1.0]], ax=ax)
    with pytest.raises(TypeError, match=r"must come from `glm\.fit`"):
        plot.coefficients(np.zeros(3), ax=ax)


def test_without_matplotlib_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ModuleNotFoundError, match=r"jexpfam\[plot\]"):
        importlib.reload(plot)


def test_a_qq_plot_pairs_sorted_data_with_quantiles(ax):
    family, x = families.exponential(), [3.0, np.nan, 1.0, 2.0]
    assert plot.qq(family, -0.5, x, weights=[1, 0, 1, 2], ax=ax) is ax
    assert_allclose(
        ax.lines[0].get_data(), [stats.expon(0, 2).ppf([1 / 8, 1 / 2, 7 / 8]), [1, 2, 3]]
    )
    many = plot.qq(family, -0.5, np.arange(9999), ax=Figure().subplots()).lines[0].get_ydata()
    assert len(many) <= 2000 and (many[0], many[-1]) == (0, 9998)
    with pytest.raises(ValueError, match="one member"):
        plot.qq(family, [-1, -2], [1, 2], ax=ax)


def test_dollars_in_a_name_stay_text():
    frame = pd.DataFrame({"cost_$_per_$": np.arange(6.0)})
    fit = glm.fit(glm.poisson(), frame, [1, 3, 2, 5, 7, 6])
    path = glm.fit_path(glm.poisson(), frame, [1, 3, 2, 5, 7, 6], penalties=[0.1, 0.01], folds=None)
    figure, (left, right) = plt.subplots(1, 2)
    plot.coefficients(fit, ax=left), plot.penalty_path(path, ax=right)
    figure.canvas.draw()
    labels = left.get_yticklabels()[0], right.get_legend().get_texts()[0]
    assert [label.get_text() for label in labels] == [r"cost_\$_per_\$"] * 2


@pytest.mark.parametrize("index", [None, pd.period_range("2020-01", periods=6, freq="D")])
def test_states_are_bands_along_the_series(ax, index):
    model = jef.hmm.HMM(families.poisson(), [0.5, 0.5], np.full((2, 2), 0.5), np.log([10, 90]))
    ax = plot.states(model, pd.Series([9, 12, 95, 80, 91, 11], index), ax=ax, lw=2)
    start = ax.convert_xunits(ax.lines[0].get_xdata())[0]
    spans = [[np.unique(p.vertices[:, 0]) - start for p in c.get_paths()] for c in ax.collections]
    assert np.concatenate(spans).tolist() == [[0, 1.5], [4.5, 5], [1.5, 4.5]]
    assert ax.get_ylim()[0] > 1
    with pytest.raises(ValueError, match="one sequence"):
        plot.states(model, [[1, 2], [3, 4]])
