"""Runs the reference under a hypothesis about a port: its rounding, its conventions and its faults."""

from voxgate.parity.replay.executor import Executor, Variation
from voxgate.parity.replay.forms import Form, KnownFault, Number, Scale
from voxgate.parity.replay.hypothesis import Hypothesis
from voxgate.parity.replay.patch import Patch
from voxgate.parity.replay.reader import Reader, Unreadable
from voxgate.parity.replay.region import Region, strided
from voxgate.parity.replay.replayer import Replayer
from voxgate.parity.replay.trace import Trace

__all__ = ["Executor", "Form", "Hypothesis", "KnownFault", "Number", "Patch", "Reader", "Region", "Replayer", "Scale"]
__all__ += ["Trace", "Unreadable", "Variation", "strided"]
