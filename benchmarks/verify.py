"""`verify --source` on a file in an unknown layout, beside the same weights in ours: python -m benchmarks.verify"""

import shutil
import statistics
import sys

from benchmarks.common import benchmark, fixture, measure, voxgate, warm
from benchmarks.convert import WIDE
from voxgate.files.gguf_file import GgufFile
from voxgate.files.gguf_header import pack_header


def with_other_names(path, other):
    """And with no keys but an architecture."""
    file = GgufFile(path)
    renamed = {f"model.{name.replace('blocks', 'layer')}": info for name, info in file.tensors.items()}
    with path.open("rb") as ours, other.open("wb") as theirs:
        theirs.write(pack_header({"general.architecture": "other"}, renamed))
        ours.seek(file.data_start)
        shutil.copyfileobj(ours, theirs, 1 << 24)
    return other


def verified(path, source):
    """The median time of three turns, and the peak memory. The file is then deleted."""
    warm(path, *source.glob("model*.safetensors"))
    runs = [voxgate("verify", path, "--source", source) for _ in range(3)]
    assert all(run.output.startswith("PASS") for run in runs)
    path.unlink()
    return statistics.median(run.seconds for run in runs), max(run.gigabytes for run in runs)


if __name__ == "__main__":
    with benchmark(__doc__, "full-2507/bf16", "full-2507/q8_0", "24b-widths/bf16") as (work, parts, _):
        for name, kind in (part.split("/") for part in parts):
            if name == "24b-widths" and not (work / name).exists():
                measure(sys.executable, "-c", WIDE, work / name)
            source, path = fixture(name, work), work / "ours.gguf"
            voxgate("convert", source, "--type", kind, "-o", path, "--force")
            other = with_other_names(path, work / "other.gguf")
            (ours, _), (seconds, peak) = verified(path, source), verified(other, source)
            print(f"{name} {kind}: {seconds:.1f} s, {seconds / ours:.2f} times ours ({ours:.1f} s); {peak:.2f} GB peak")
