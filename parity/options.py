"""What to check, and the command line that says the same."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from voxgate.convert.options import LABELS, Build
from voxgate.engines.options import EngineOptions
from voxgate.errors import VoxgateError
from voxgate.model.arithmetic import Arithmetic
from voxgate.parity.result import Report
from voxgate.request import Request
from voxgate.support.options import flags, group, normalise, option

_RUN_HELP = (
    "Run your port on each clip, with no shell: 'my-port {gguf} {audio} {dump}'. "
    "It may also hold {mmproj}, {model}, {language}, {delay_ms}, {feed_samples} and {max_tokens}."
)
_ARITHMETIC_HELP = (
    "How the port rounds. Give f32, tf32, ggml, ggml-arm, f16 or bf16, and refine it as in bf16,enc=f32,dec.kv=fp8.  "
    "[default: ggml for the two engines and transcribe.cpp's dumps, otherwise f32]"
)


@dataclass(frozen=True)
class Options(EngineOptions):
    source: str | Path
    gguf: Path | None = option(None, "Check this file, and do not convert one.", "FILE")
    weights: Path | None = option(None, "Your port's own weights: GGUF or safetensors, in any layout.", "FILE|FOLDER")
    build: Build = group(Build, without=LABELS)
    audio: Sequence[Path] = option((), "A clip to run on.  [default: the two probe clips]", "FILE")
    request: Request = group(Request)
    candidate: Path | None = option(None, "Judge a port's dump folder, and run nothing.", "DIR")
    arithmetic: str | None = option(None, _ARITHMETIC_HELP, "SETTING,...")
    tolerances: Path | None = option(None, "Further bounds for each gate: max_abs and mean_abs.", "FILE")
    gate: Sequence[str] = option((), "Judge only these gates, such as 'enc.*'.", "PATTERN")
    inner: Sequence[str] = option((), "Add these inner gates, such as enc.block.3.", "PATTERN")
    allow: Sequence[str] = option((), "Accept these faults, such as 'padding-*' or dec-norm-eps=1e-6.", "CAUSE[=VALUE]")
    allow_gate: Sequence[str] = option((), "Accept whatever these gates hold, and judge the rest from them.", "GATE")
    screen: bool = option(True, "Whether to look for known faults below the rounding noise.")
    naming: bool = option(
        True, "Whether to look for the cause of a gate that fails. That takes most of a failure's time."
    )
    shortcuts: bool = option(True, "Without them, every gate is isolated and gets all of its first imitations.")
    run: str | None = option(None, _RUN_HELP, "COMMAND")
    timeout: float = option(1800, "For each run of that command.  [default: 1800]", "SECONDS", bounds=(0.001, 1e6))
    thorough: bool = option(False, "Add other delays and feeds, exactly 30 s, and 44.1 kHz stereo.")
    mmproj: Path | None = option(None, "Of a llama.cpp text model.  [default: the one beside it that fits]", "FILE")

    def __post_init__(self) -> None:
        normalise(self)

    @property
    def describes_a_file(self) -> bool:
        build = self.build
        return build.type.lower() != "auto" or bool(build.type_for or build.layout or build.unpooled)

    def validate(self) -> None:
        super().validate()
        if self.allow and not self.naming:
            raise VoxgateError("--allow accepts a fault by its name, so it cannot go with --no-naming.")
        if self.arithmetic is not None:
            Arithmetic.parse(self.arithmetic)
        if self.gguf and self.describes_a_file:
            raise VoxgateError(
                "--gguf names a finished file, so it cannot go with --type, --type-for, --layout or --unpooled."
            )
        if self.weights and (self.gguf or self.describes_a_file or "{gguf}" in (self.run or "")):
            raise VoxgateError("--weights names what the port reads, so it cannot go with --gguf, --type or {gguf}.")
        if self.weights and self.candidate is None and self.run is None:
            raise VoxgateError(
                "--weights is for your own port, so it needs --run or --candidate. An engine takes --gguf."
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
            from voxgate.engines.bundled import RUNTIME  # pytest imports this module in every project

            RUNTIME.prepare()

    def command(self) -> str:
        return shlex.join(["voxgate", "check", str(self.source), *flags(self)])

    def report(self) -> Report:
        """With nothing found yet."""
        return Report(str(self.source), str(self.candidate or self.run or self.engine), self.command())

    def inputs(self) -> list[Path]:
        """The files that are named for reading, and a dump's text, which may be empty."""
        from voxgate.files.dumps import TEXT_FILE

        text = [self.candidate / TEXT_FILE] if self.candidate else []
        return [path for path in (self.gguf, self.weights, self.mmproj, self.tolerances, *self.audio, *text) if path]
