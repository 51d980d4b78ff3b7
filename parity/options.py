"""What to check, and the command line that says the same."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from voxgate.api import Build
from voxgate.engines.bundled import RUNTIME
from voxgate.engines.choosing import require_engine
from voxgate.errors import VoxgateError
from voxgate.files.dumps import TEXT_FILE
from voxgate.model.arithmetic import Arithmetic
from voxgate.parity.result import Report
from voxgate.request import Request
from voxgate.support.flags import flags


@dataclass(frozen=True)
class Options:
    """Each field is the `voxgate check` option of that name."""

    source: str | Path
    gguf: Path | None = None
    build: Build = field(default_factory=Build)
    audio: Sequence[Path] = ()  # by default, the probe clips
    request: Request = field(default_factory=Request)
    engine: str = "runtime"
    candidate: Path | None = None
    arithmetic: str | None = None
    tolerances: Path | None = None
    gate: Sequence[str] = ()
    screen: bool = True
    allow: Sequence[str] = ()
    shortcuts: bool = True
    naming: bool = True
    inner: Sequence[str] = ()
    run: str | None = None
    timeout: float = 1800  # seconds, for each run of that command
    thorough: bool = False
    mmproj: Path | None = None
    llama_lib: Path | None = None
    flash_attn: bool = True

    @property
    def describes_a_file(self) -> bool:
        build = self.build
        return build.type.lower() != "auto" or bool(build.type_for or build.layout or build.unpooled)

    def validate(self) -> None:
        require_engine(self.engine, self.llama_lib, self.flash_attn)
        if self.arithmetic is not None:
            Arithmetic.parse(self.arithmetic)
        if self.gguf and self.describes_a_file:
            raise VoxgateError(
                "--gguf names a finished file, so it cannot go with --type, --type-for, --layout or --unpooled."
            )
        if self.mmproj and not self.gguf:
            raise VoxgateError("--mmproj needs --gguf: the text model that it belongs to.")
        if (self.candidate is not None) + (self.run is not None) + (self.engine != "runtime") > 1:
            raise VoxgateError("--engine and --run each run a port, and --candidate reads its dump. Give one of them.")
        if self.candidate and self.thorough:
            raise VoxgateError("--thorough runs the port on more probes, so it needs --run in place of --candidate.")
        if self.candidate and len(self.audio) != 1:
            raise VoxgateError("--candidate needs exactly one --audio: the clip that the port heard.")

    def prepare(self) -> None:
        """Have the runtime start up while the check does."""
        if self.engine == "runtime" and not (self.candidate or self.run):
            RUNTIME.prepare()

    def command(self) -> str:
        return shlex.join(["voxgate", "check", str(self.source), *flags(self)])

    def report(self) -> Report:
        """With nothing found yet."""
        return Report(str(self.source), str(self.candidate or self.run or self.engine), self.command())

    def inputs(self) -> list[Path]:
        """The files that are named for reading, and a dump's text, which may be empty."""
        text = [Path(self.candidate, TEXT_FILE)] if self.candidate else []
        return [Path(path) for path in (self.gguf, self.mmproj, self.tolerances, *self.audio, *text) if path]
