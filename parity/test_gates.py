"""Every gate as a pytest item, for a matrix of models, types and clips. Each cell of it is checked once."""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest

from voxgate import api
from voxgate.errors import VoxgateError
from voxgate.files.dumps import Dump
from voxgate.fixtures.probes import CLIPS, clip_path
from voxgate.model import gates
from voxgate.parity.options import Options
from voxgate.parity.plugin import MATRIX
from voxgate.parity.result import Status
from voxgate.parity.selection import Selection
from voxgate.support import cache
from voxgate.support.hub import Need
from voxgate.support.options import from_keywords
from voxgate.support.process import require_supported_system
from voxgate.support.terminal import printable

VERDICT = "verdict"


def _cells(config: pytest.Config) -> Iterator[tuple[str, Options]]:
    given = {name[4:]: value for name, value in vars(config.option).items() if name[:4] == "vox_" and value is not None}
    if given.keys() & {"gguf", "candidate", "run"} and "model" not in given:
        raise VoxgateError("--vox-gguf, --vox-run and --vox-candidate need --vox-model, to say what to compare with.")
    if "candidate" in given and len(given.get("audio", ())) != 1:
        raise VoxgateError("--vox-candidate needs exactly one --vox-audio: the clip that the port heard.")
    common = {name: value for name, value in given.items() if name not in MATRIX}
    models = [(model, common) for model in given.get("model", ["sharp-2507", "sharp-2602"])]
    if not given.keys() & {"model", "stream"}:
        models.append(("sharp-2602", common | {"stream": True}))
    clips = given.get("audio", list(map(clip_path, CLIPS)))
    for (model, keywords), kind, clip in product(models, given.get("type", ["auto"]), clips):
        options = from_keywords(Options, keywords | {"type": kind, "audio": clip}, source=model)
        options = replace(options, thorough=options.thorough and clip is clips[0])  # its probes need no repeating
        parts = [Path(model).name, kind * (kind != "auto"), "streamed" * options.request.stream, clip.stem]
        yield "-".join(filter(None, parts)), options


def _gates(options: Options) -> list[str]:
    hp = api.open_checkpoint(options.source, options.build, Need.HEADERS).hp
    selection = Selection(hp, options.gate, gates.DEFAULT_STEPS, inner=options.inner)
    if options.candidate:
        selection = selection.with_dumped(Dump(options.candidate).names.intersection(gates.inner_gates(hp)))
    streams = options.request.stream or options.engine == "llama.cpp"
    unstreamed = () if streams else [gates.logits_gate(step, True) for step in selection.steps]
    return [gate.name for gate in selection.gates if gate.name not in unstreamed]


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    items = []
    try:
        require_supported_system()
        for label, options in _cells(metafunc.config):
            selected = _gates(options)
            group = pytest.mark.xdist_group(cache.digest(options)[:8])
            items += [pytest.param(options, gate, id=f"{label}-{gate}", marks=group) for gate in (*selected, VERDICT)]
    except VoxgateError as error:
        pytest.exit(printable(str(error)), returncode=2)
    metafunc.parametrize(("options", "gate"), items)


def _outcomes(options: Options, selected: Collection[str]) -> dict[str, tuple[str, str]]:
    """What pytest is to do with each gate, and why. The empty name covers those that were not compared."""
    options.prepare()
    from voxgate.parity.check import check  # seconds, which listing the items need not take
    from voxgate.parity.report.data import verdict_text

    try:
        report = check(options, () if VERDICT in selected else selected)
    except (VoxgateError, OSError) as error:
        return {"": ("fail", printable(f"Could not run: {error}"))}
    verdict = ("pass" if report.passed else "fail", verdict_text(report))
    outcomes: dict[str, tuple[str, str]] = {
        result.name: (
            "pass" if result.is_right_for_its_input else "fail",
            printable(f"{result.status}: {result.message}"),
        )
        for result in report.gates
        if result.status is not Status.ABSENT
    }
    at_fault = dict.fromkeys([VERDICT, *(fault.gate for fault in report.faults)], verdict)
    has_run = report.gates and not report.problems
    return outcomes | at_fault | {"": ("skip", "The port did not dump it.") if has_run else verdict}


def _selected(options: Options, session: pytest.Session) -> list[str]:
    cells = (getattr(item, "callspec", None) for item in session.items)
    return [cell.params["gate"] for cell in cells if cell and cell.params.get("options") == options]


def _was_asked_for(gate: str, options: Options, compared: Collection[str], request: pytest.FixtureRequest) -> bool:
    """Whether to skip this gate would let a selection pass that compared nothing, or one of its words."""
    selected = _selected(options, request.session)
    words = [word for word in re.findall(r"[^\s()]+", request.config.option.keyword.lower()) if word in gate]
    unanswered = [word for word in words if not any(word in name for name in compared)]
    return bool(set(unanswered) - {"and", "or", "not"}) or not set(selected) & set(compared)


@pytest.fixture(scope="session")
def shared(tmp_path_factory: pytest.TempPathFactory, request: pytest.FixtureRequest) -> Path:
    """A folder that all pytest-xdist workers of this run see, and no other run."""
    own, worker = tmp_path_factory.getbasetemp(), getattr(request.config, "workerinput", None)
    folder = own.parent / worker["testrunuid"] if worker else tmp_path_factory.mktemp("voxgate")
    folder.mkdir(exist_ok=True)
    return folder


def test_gate(options: Options, gate: str, shared: Path, request: pytest.FixtureRequest) -> None:
    stored = shared / f"{cache.digest(options)}.json"
    with cache.lock(str(stored)):
        if not stored.exists():
            stored.write_text(json.dumps(_outcomes(options, _selected(options, request.session))))
    outcomes = json.loads(stored.read_text())
    outcome, message = outcomes.get(gate, outcomes[""])
    if outcome == "skip" and not _was_asked_for(gate, options, outcomes, request):
        pytest.skip(message)
    if outcome != "pass":
        pytest.fail(message, pytrace=False)
