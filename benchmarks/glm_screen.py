"""A screen of 20,000 genes with 3 against 3 samples, beside edgeR if R has it."""

import math
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
from harness import OURS, Timing, Workload, race_from_new_processes

from jexpfam import ConvergenceWarning, glm

GROUP = np.repeat([0.0, 1.0], 3)[:, None]
DEPTHS = np.array([0.7, 1.0, 1.4, 0.8, 1.2, 1.0])
# R times itself, so that starting it and reading the counts are left out, as our imports are.
EDGER = """
suppressMessages(library(edgeR))
counts <- as.matrix(read.table(commandArgs(TRUE)))
design <- cbind(1, rep(0:1, each = 3))
screen <- function() {
  genes <- estimateDisp(DGEList(counts), design)
  glmLRT(glmFit(genes, design))$table$PValue
}
times <- replicate(4, system.time(p <<- screen())[["elapsed"]])
cat(times[1], median(times[-1]), mean(p < 0.05))
"""


def null_counts(count=20_000, scatter=0.5):
    """Dispersions scatter around a falling trend, and no gene differs between the groups."""
    rng = np.random.default_rng(0)
    means = np.exp(rng.normal(4, 2, count).clip(1))
    theta = 1 / ((0.05 + 1 / means) * np.exp(rng.normal(0, scatter, len(means))))[:, None]
    return rng.negative_binomial(theta, theta / (theta + means[:, None] * DEPTHS))


def screen(counts):
    offset = np.log(counts.sum(axis=0))
    response = glm.negative_binomial(glm.moderated_theta(GROUP, counts, offset=offset)[:, None])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # some genes are zero in one group
        fits = [glm.fit_many(response, X, counts, offset=offset) for X in (GROUP[:, :0], GROUP)]
    return glm.anova(*fits).p_values[:, 1]


def genes() -> Workload:
    counts = null_counts()
    contenders = {OURS: lambda: np.nan_to_num(screen(counts), nan=1)}
    return Workload("Screen of 20,000 genes, 3 against 3", contenders, tolerance=0)


WORKLOADS = {"genes": genes}


def run(names=None) -> list[Timing]:
    (ours,), counts = race_from_new_processes("glm_screen", names), null_counts()
    print(f"  share of our p-values below 0.05: {np.mean(screen(counts) < 0.05):.3f}")
    for scatter in (0, 0.5, 1):
        p_values = screen(null_counts(200_000, scatter))
        found = {level: int(np.sum(p_values < level)) for level in (0.05, 1e-3, 1e-4)}
        print(f"  of 200,000 null genes with a scatter of {scatter}, below each level: {found}")
    if not shutil.which("Rscript"):
        print("skipping edgeR: R is not installed")
        return [ours]
    with tempfile.TemporaryDirectory() as folder:
        np.savetxt(path := Path(folder, "counts.txt"), counts, "%d")
        answer = subprocess.check_output(["Rscript", "-", path], input=EDGER, text=True)
    first, warm, share = map(float, answer.split())
    cells = (
        f"{1e3 * first:11.0f}{first / ours.first:8.2f}{1e3 * warm:11.2f}{warm / ours.seconds:8.2f}"
    )
    print(f"  {'edgeR':34}{cells}\n  share of its p-values below 0.05: {share:.3f}")
    return [ours, Timing(ours.workload, "edgeR", warm, first, math.nan)]


if __name__ == "__main__":
    run(sys.argv[1:])
