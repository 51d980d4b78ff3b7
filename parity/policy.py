"""Every number that can change a verdict, with the reason for its value. Budgets stay with their searches."""

# Limits. A row's error is its L2 distance from the reference's row, over that row's size.
TENSOR_FLOOR = 2e-5  # right float32 ports differ by about 1e-6 for each block, since they sum in other orders
ROW_FLOOR = 1e-3  # one row of a trained model can be far more sensitive than the typical one
MARGIN = 3  # times the imitations' error. Real ports reach about the imitations' own, and at times twice that
ROW_MARGIN = 6  # times a row's own noise. It is wider than MARGIN, since a gate has thousands of rows
LEAST_TREND = 0.5  # times the noise is always allowed as a gain or a bias, since ports round their constants too
IMITATIONS = 3  # for a gate that holds. The worst of them counts, since rounding meets an outlier only by chance
MOST_IMITATIONS = 18  # one normal number is over MARGIN times the worst of so many about once in a million times
ODDS = 1e6  # one normal number is r times the worst of n about once in r^n times. At these odds, no more are drawn
STEADY = 1.1  # three draws are this nearly equally far apart only if their noise has many dimensions
DITHER = 0.03  # each imitation rounds on a grid that is scaled by up to this, so that their errors are independent
SMALL_ROW = 100  # a row counts as at least a hundredth of the usual one, so that a row of almost nothing cannot fail
F16_ERROR = 2.1e-4  # the RMS relative error of one rounding to F16, from which sums in F16 are imitated
RESAMPLER_ERROR = 0.01  # a barely good resampler is 0.1 dB off, and damps what it should remove by only 40 dB

# How a dump is read.
ABSURD = 1000  # times the reference's largest value. No rounding gives that, and nothing after it can be judged
LONGEST = 3  # times the right length, or 30 s if that is more. Up to this, later stages take the port's rows
CLEARLY_CLOSER = 0.8  # q and k are taken to be in the RoPE order that leaves less than this share of the other's error
GROSS_ERROR = 0.1  # half of a gate's rows may be pooled frames only if, as its first chunks, they are this far off

# Shortcuts, which must give the verdict of the full work.
WELL_UNDER = 4  # a gate this far under the floors needs no isolating, even if its stage triples its input's error
CLEAR_INFLUENCE = 16  # times the row limit. A block that adds so much shows under the limits of any imitation
AS_CLOSE = 3  # a few branches of tokens suffice if they bring later logits within this factor of the first step's error

# Tokens.
RIVAL_TOKENS = 8  # the next best. Rounding may move the other logits quite differently, but they cannot win
NEAR_TIE = 2 * MARGIN  # times the RMS by which rounding moves those against the best, doubled for the tail
LOST_TIES = 1  # lost near-ties may add up to this many whole ones, beyond MARGIN times what an imitation loses
HEAD_SPREAD = 4  # the last norm fixes the size of the head's input, so right logits' spread varies by less than this
ENDLESS = 256  # tokens. No speech loops for so long, so a port may give up there if it says so
FEWEST_REPEATS = 4  # a phrase that ends the tokens this often is taken for the doing of a repeat guard
KNOWN_GUARD = 11  # mlx-voxtral stops when one token has come this often

# Signatures of known faults. The share of a signature in a port's error is 1 with the fault, and 0 without.
NOISE_SAMPLES = 6  # imitations, from which the spread of a share under rounding alone is estimated
FLOAT32_NOISE = 1e-7  # the least noise of a row, which is about one unit in float32's last place
SMALLEST_SIGNATURE = 3e-7  # one unit of bias in a port's square root could imitate a smaller one
WIDEST_SPREAD = 0.15  # with a wider spread, a share of 1 is less than about seven spreads from 0
PRESENT_SIGMAS = 6  # from 0. Every check screens for about a hundred forms, and none may be found by chance
PRESENT_WITHIN = 0.2  # of 1, plus two spreads. A fault's effect on a rounding port is not exactly its signature
ABSENT_SIGMAS = 5  # from 1, so that a fault that is there is almost never ruled out
HALFWAY = 0.5  # a share that is nearer to 1 than this is never called absent
SCREENED_BLOCKS = 4  # of each stack. A mistake in the code of a block is in every block

# Naming a cause, which --allow can then accept.
NOISE_SLACK = 1.5  # times the imitations' error may be left once the cause is replayed. That is half of MARGIN
LEAST_REDUCTION = 5  # in float32, where the floor is far above the noise, a cause must cut the error by this factor
LEAST_LIKENESS = 0.3  # the cosine between the port's error and that of the coarser rounding that it is said to have
SIGNIFICANT_LIKENESS = 5  # times the cosine that the same rounding on another grid reaches by chance
SAME_ROUNDING = 0.9  # a cosine that is proof by itself, where the error has few dimensions and chance reaches far

# Whether every block ran.
NARROW_LIMIT = 1e-3  # under such a limit, a block whose absence did not show would do next to nothing
SAFE_INFLUENCE = 4  # times the row limit must a block add, since later blocks and the last norm may damp it
