"""`voxgate kit`: the taps that a port includes to dump its gates."""

from pathlib import Path

from voxgate.support.outputs import Output, claim

_NAMES = ("voxgate_tap.h", "voxgate_tap.py")


def write_kit(folder: Path) -> list[Path]:
    """A copy that differs may hold the user's own changes, so it is refused."""
    contents = {folder / name: Path(__file__).with_name(name).read_bytes() for name in _NAMES}
    outputs = [Output(path, "the current tap", lambda path: path.read_bytes() == contents[path]) for path in contents]
    claim(outputs, ())
    for output in outputs:
        output.write(contents[output.path])
    return list(contents)
