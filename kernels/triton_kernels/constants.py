"""The numbers that the kernels share with the code that launches them, which has no Triton."""

from ..sampling import END_SHARE, GOLDEN_STEP, MOST_ROWS, ROW_ALLOWANCE, TURNS  # noqa: F401
from ..sparse.budget import LEVEL_OF_ONE, LEVELS, LEVELS_PER_OCTAVE  # noqa: F401
from ..sparse.orders import WITHIN_BITS  # noqa: F401

ALIGNMENT = 8  # of every stride and head_dim, in elements
# A check's faults: an error in thousandths, two flags, and from VERDICTS one flag for each head.
ERROR, NON_FINITE, UPSTREAM, VERDICTS = 0, 1, 2, 4
NOT_CAUSAL, FROM_START, FROM_END = range(3)  # where a causal mask's diagonal lies
CHUNKS = 16  # the most programs that share the search for V's range
K_SHIFT, V_MEAN, V_STEP, BALANCE, STATISTICS = range(5)  # rows of a unit's statistics
POOL = 64  # means in a tile. With more, their bias would make the long loop spill registers
COVARIANCE_PARTS = 3  # of each head's sample
MOST_CENTRES = 512
CENTRES, TOKENS = 64, 128  # in a tile of k-means
