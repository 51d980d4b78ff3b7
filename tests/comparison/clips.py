"""Recordings to compare on."""

from tests.helpers import LONG, wav
from voxgate.audio import load_audio


def excerpts(folder, count):
    folder.mkdir()
    speech = load_audio(LONG)
    for n in range(count):
        wav(folder / f"{n}.wav", speech[8000 * n :][: 24000 + 1000 * n])
    return folder
