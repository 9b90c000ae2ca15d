"""Every size at which the library changes its method, cuts its work or refuses, with the reason.

Tolerances and caps on steps belong to one algorithm, and stand beside it.
"""

import jax

# Limits. Past these a call is refused, or goes another way.

# Points of a support that are summed one by one; each member holds a logit for every one.
MAX_ENUMERATED = 1 << 16
# Binary units whose states are enumerated; each one more doubles the time.
MAX_UNITS = 24
# Unknowns whose Hessian is formed and factored: 128 MB in float64, and seconds of work.
MAX_DENSE_COEFFICIENTS = 4096
# Statistics of a fit with no log partition. An Ising model with all pairs of 127 spins has fewer.
MAX_LOCAL_STATISTICS = 8192
# Values of one entry that a pseudo-likelihood sums over.
MAX_ENTRY_VALUES = 1024
# Parameters of a variational fit that has a derivative; `ELBO_DRAWS` are too few for more.
MAX_DIFFERENTIATED_APPROXIMATION = 1024
# Parameters of a family whose covariance is formed when it is read: 4 GB in float32.
MAX_COVARIANCE_SIZE = 1 << 15
# Entries of a formula's dense columns, which is 16 GB in float64.
MAX_FORMULA_ENTRIES = 1 << 31
# Parameters for which the search for a valid η tries all 3ⁿ patterns of signs.
MAX_SIZE_FOR_ALL_SIGNS = 5

# Short vectors. Written out entry by entry they fuse into one loop over the batch, which a
# reduction prevents, but the program grows with the length.

# A plain sum. It occurs all over a program, so the bound is low.
MAX_UNROLLED_SUM = 4
# A sum with a log-gamma series in each term.
MAX_UNROLLED_SHARES = 12
# The value of a log-sum-exp; its derivatives are faster by reductions.
MAX_UNROLLED_LOGITS = 32

# Pieces of work that stay in a CPU's cache.

# An accelerator wants few, large kernels, so `piece_size` multiplies by this.
ACCELERATOR_FACTOR = 256
# Lanes that are gathered at a time for a costly repair.
GATHERED_LANES = 1024
# Entries of the intermediates of a block of lanes.
LANE_BLOCK_ENTRIES = 1 << 17
# Statistics of a block of rows, which are formed anew in each pass and never stored.
STATISTIC_BLOCK_ENTRIES = 1 << 16
# Rows in such a block, however many statistics: fewer would make its products slow.
MIN_STATISTIC_BLOCK_ROWS = 256
# Entries of X in a block of a pass that forms a Gram matrix.
DESIGN_BLOCK_ENTRIES = 1 << 18
# The same on an accelerator, where blocks only bound the memory.
ACCELERATOR_BLOCK_ENTRIES = 1 << 27
# A block of a pass that only multiplies by X and by its transpose; the fastest measured.
PRODUCT_BLOCK_BYTES = 2 << 20
# Each further vector in such a pass takes about as much cache as this many columns of X.
PRODUCT_VECTOR_WEIGHT = 32
# The rows for which a likelihood is compiled on the host. The first wastes little on a small fit,
# and the second makes the cost of a call negligible.
KERNEL_ROWS = (512, 32768)
# Rows above which the second is used.
MIN_LONG_ROWS = 8192
# The members for which EM compiles Newton's method, however many components there are.
MEMBERS_PER_CALL = 12
# The rows for which a summary is compiled: few enough for a small fit, and worth a call.
PIECE_ROWS = 4096
# Entries of X that the host scales and multiplies at a time for a Gram matrix.
HOST_GRAM_ENTRIES = 1 << 16
# Combinations of the levels of several factors that the host looks up, or sums, by one code.
MAX_JOINT_LEVELS = 4096
# A tile of a prepared design, which is read in place and so can be larger than a block.
TILE_BYTES = 8 << 20
# Compile time grows with the number of tiles.
MAX_TILES = 32
# Rows times responses that `fit_many` fits together on the host, enough to amortise Python.
HOST_RESPONSE_ENTRIES = 1 << 19
# The same when it is traced.
RESPONSE_CHUNK_ENTRIES = 1 << 15
# Units whose states make the columns of a Boltzmann family's table of logits.
TABLE_COLUMN_UNITS = 8
# Rows of that table at a time, which makes 4,096 logits.
TABLE_BLOCK_ROWS = 16
# Visible states of a machine at a time; each has a row of hidden activations.
STATE_BLOCK_ROWS = 256

# Bounds on memory.

# Statistics that a summary holds at once.
SUMMARY_BLOCK_ENTRIES = 1 << 20
# Draws at which a target is evaluated at once, since each may need scratch for every row of data.
ELBO_BLOCK_DRAWS = 256
# Columns of a matrix that are formed together, when each needs scratch for every row of data.
COLUMNS_AT_ONCE = 32
# Entries of X in a block on the host, where a basis or a Gram matrix makes a copy of it.
HOST_BLOCK_ENTRIES = 1 << 22
# Entries of factors or of a sparse matrix that are ever expanded to dense columns.
MAX_EXPANDED_ENTRIES = 1 << 26
# Entries in the table of the rows' outer products, which many responses share.
MAX_OUTER_PRODUCTS = 1 << 24
# Partial sums that a float32 sum by groups keeps.
MAX_PARTIAL_SUMS = 1 << 20

# Where another method becomes the better one.

# Parameters up to which a fit outside `jit` takes Newton's steps from Python. Each step calls a
# kernel once for every parameter.
MAX_HOST_PARAMS = 16
# Statistics up to which a soft target is checked entry by entry, or by solving for its member.
MAX_SOLVED_TARGET = 16
# Statistics from which a fit with no log partition first finds the few that each entry changes.
MIN_SPARSE_STATISTICS = 128
# Terms in one running float32 sum; a longer one drifts.
RUNNING_SUM_LENGTH = 1024
# Entries from which the kernel that a product gets matters more than the time to trace it.
MIN_LIBRARY_PRODUCT = 2048
# Statistics from which a sum by a family's `inner_product` beats forming them for each row.
MIN_IMPLICIT_STATISTICS = 64
# Parameters up to which forming the Fisher matrix costs no more than solving by iteration.
MAX_DENSE_FISHER = 256
# Columns up to which a loop over a batch of matrices beats one LAPACK call for each.
MAX_BATCHED_CHOLESKY = 16
# On the host, the number of matrices for each of their columns from which that holds.
MIN_SOLVES_PER_COLUMN = 8
# Columns above which LAPACK gets a first try, before the loop that skips aliased ones.
MAX_LOOPED_CHOLESKY = 64
# Columns of a triangle that NumPy solves in one call; a larger one is halved.
MAX_DIRECT_TRIANGLE = 64
# Columns up to which a traced float32 fit expands factors and sparse matrices, to condition them.
MAX_EXPANDED_COLUMNS = 64
# Rows so few that compiling a sum costs more than running it, so several share one kernel.
MAX_STACKED_ROWS = 256
# Columns beyond which copying blocks of a plain X for one vector costs more than the cache saves.
MAX_BLOCKED_COLUMNS = 24
# Entries of X below which plain autodiff is as fast as the fused pass.
MIN_FUSED_ENTRIES = 1 << 16
# Rows times responses from which `fit_many` on the host compiles whole passes, which halves them.
MIN_COMPILED_ENTRIES = 1 << 21
# A chunk of responses gives up on its last ones when they are no more than one in this many.
RESPONSES_PER_STRAGGLER = 10
# Responses on the safe path, beyond which fitting them in turn takes longer than compiling.
MAX_FITS_IN_TURN = 250

# Samples of rows that stand for all of them.

# Draws that tell whether a user's sampler has the right derivative, to a few percent.
SAMPLER_TRIAL_DRAWS = 8192
# Draws that measure the ELBO of a variational fit, to about 0.01, and the tail of its weights.
ELBO_DRAWS = 8192
# Rows that are tried as seeds of a mixture, for each component; each costs one M step.
SEED_CANDIDATES = 8
# The sample that seeds a mixture; a component of 1% still has 40 rows in it.
SEEDING_ROWS = 4096
# Responses that fix one point of a trend in θ, to about 6% with four spare rows each.
MIN_RESPONSES_PER_BIN = 200
# Points of that trend; more would follow noise.
MAX_TREND_BINS = 20
# The sample of responses that chooses how far θ is shrunk.
PRIOR_SAMPLE_RESPONSES = 4000
# The least sample that starts a large GLM; a smaller one would save no time.
MIN_SAMPLE_ROWS = 10_000
# With this many rows in it, its fit is close enough for Newton's full steps.
START_ROWS_PER_COEFFICIENT = 100


def piece_size(on_cpu: int) -> int:
    """How much to work on at a time: what fits a CPU's cache, or what fills an accelerator."""
    return on_cpu if jax.default_backend() == "cpu" else on_cpu * ACCELERATOR_FACTOR
