"""Draw one to three faults of a front end at once, and count how many are named: python -m benchmarks.front_ends"""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.front_ends import drawn, judged, score
from voxgate.support.process import tune

if __name__ == "__main__":
    tune()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=200)
    options, named, misnamed, passed = parser.parse_args(), 0, 0, 0
    for seed in range(options.first, options.first + options.count):
        with tempfile.TemporaryDirectory() as folder:
            report = judged(front_end := drawn(seed), Path(folder), seed)
        is_named, wrong_names = score(front_end, report)
        named, misnamed, passed = named + is_named, misnamed + bool(wrong_names), passed + report.passed
        if wrong_names or not is_named:
            found = [(fault.gate, fault.suspects, fault.value) for fault in report.faults]
            print(f"seed {seed}: {front_end.faults} gave {found}", flush=True)
    print(f"Of {options.count} ports, {named} have every fault named, {misnamed} have a wrong name, and {passed} pass.")
    sys.exit(named < 0.9 * options.count or misnamed > 0 or passed > 0)
