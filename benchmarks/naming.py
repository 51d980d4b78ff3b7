"""How many faults planted at random does the judge place and name? python -m benchmarks.naming"""

import argparse
import statistics
import sys

import transformers

from tests.generated.drawing import kind_of
from tests.generated.trial import judge, trial
from tests.generated.uncovered import UNCOVERED
from tests.helpers import FAMILIES

COUNTS = ("placed", "named", "named_by_identity", "misnamed", "missed", "surplus")
LEAST_NAMED = 0.9


def seed_range(text):
    start, stop = text.split(":")
    return range(int(start), int(stop))


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=seed_range, default=range(200), metavar="A:B", help="default: 0:200")
    parser.add_argument("--model", action="append", metavar="NAME", help="repeat it to alternate (default: 2507, 2602)")
    parser.add_argument("--arithmetic", choices=("f32", "ggml"), default="f32")
    parser.add_argument("--kind", default="", metavar="SUBSTRING", help="run only the seeds of these kinds")
    parser.add_argument("--uncovered", action="store_true", help="run the plants that no hypothesis covers instead")
    return parser.parse_args()


def print_totals(scores):
    print(f"\n{len(scores)} plants, after {sum(score.plant.redraws for score in scores)} redraws")
    for name in COUNTS:
        total = sum(getattr(score, name) for score in scores)
        print(f"{name.replace('_', ' ')}: {total} ({total / len(scores):.1%})")
    seconds = [score.seconds for score in scores]
    print(f"seconds a check: median {statistics.median(seconds):.1f}, longest {max(seconds):.1f}")


def is_good_enough(scores, arithmetic):
    if any(score.misnamed for score in scores):
        return False
    if arithmetic != "f32":  # rounding hides faint faults
        return True
    named = sum(score.named for score in scores)
    return all(score.placed for score in scores) and named >= LEAST_NAMED * len(scores)


def try_uncovered(arithmetic):
    """Whether each stays unexplained, at its block and then at its operation."""
    right = 0
    for place, plant in UNCOVERED:
        scores = [judge(plant, arithmetic, inner) for inner in ([], [place])]
        right += all(score.placed and not (score.misnamed or score.surplus) for score in scores)
        print(*scores, sep="\n", flush=True)
    print(f"\n{right} of {len(UNCOVERED)} are placed both ways, listed once and left unexplained")
    return right == len(UNCOVERED)


def main():
    options = parse_options()
    transformers.logging.disable_progress_bar()
    if options.uncovered:
        sys.exit(not try_uncovered(options.arithmetic))
    models, scores = options.model or FAMILIES, []
    for seed in options.seeds:
        model = models[seed % len(models)]
        if options.kind in kind_of(seed, model):
            scores.append(trial(seed, model, options.arithmetic))
            print(f"{seed} {model} | {scores[-1]}", flush=True)
    if not scores:
        sys.exit("None of these seeds is of that kind.")
    print_totals(scores)
    sys.exit(not is_good_enough(scores, options.arithmetic))


if __name__ == "__main__":
    main()
