"""Build the wheel from the sdist, check that it holds every source file, and run it outside the checkout."""

import os
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FOLDERS = ("convert", "fixtures", "parity", "runtime")


def source_files():
    homes = {ROOT / "src" / "voxgate": Path("voxgate")} | {ROOT / name: Path("voxgate", name) for name in FOLDERS}
    for home, inside in homes.items():
        for folder, _, names in os.walk(home):  # which does not follow the links
            if "__pycache__" not in folder:
                yield from (
                    (inside / Path(folder, name).relative_to(home)).as_posix() for name in names if name[0] != "."
                )


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stdout[-4000:]}{done.stderr[-4000:]}")
    return done.stdout


for name in FOLDERS:  # mypy and import-linter would pass over a dangling link
    if (ROOT / "src" / "voxgate" / name).resolve() != ROOT / name:
        sys.exit(f"src/voxgate/{name} must be a link to ../../{name}")

with tempfile.TemporaryDirectory() as scratch:
    work = Path(scratch).resolve()
    run(sys.executable, "-m", "build", "--outdir", work, ROOT)
    (wheel,) = work.glob("*.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    if difference := packed ^ set(source_files()):
        sys.exit(f"The wheel and the source differ in {sorted(difference)}. See [tool.setuptools] in pyproject.toml.")

    # A new environment that borrows this one's libraries, but not its editable voxgate.
    venv.create(work / "env")
    python = work / "env" / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", wheel)
    (site,) = work.glob("env/lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    outside = {"cwd": work, "env": os.environ | {"VOXGATE_CACHE": str(work / "cache")}}
    if not run(python, "-c", "import voxgate.runtime as r; print(r.__file__)", **outside).startswith(str(site)):
        sys.exit("The checkout was imported in place of the wheel.")
    print(run(python.with_name("voxgate"), "check", "tiny-2507", "--html", "report.html", **outside).splitlines()[-2])
    run(python, "-m", "pytest", "--pyargs", "voxgate.parity", "--vox-model", "tiny-2507", "--collect-only", **outside)
print(f"{wheel.name} holds all {len(packed)} files and runs")
