"""A port made of a private copy of transformers' modules, run stage by stage over all positions at once."""

from copy import deepcopy

import torch
from torch import nn

from tests.generated import sources
from tests.generated.block import Block
from voxgate.model.gates import EMBEDDED, ENCODED, FUSED, HIDDEN, LOGITS, MEL, PROJECTED, PROMPT, STEM, TOKENS
from voxgate.model.hparams import CHUNK_FRAMES, SAMPLE_RATE


class Stem(nn.Module):
    """transformers' convolutions. Its forward fixes their GELUs, which are modules here so that they can change."""

    def __init__(self, owner):
        super().__init__()
        self.convolutions = nn.ModuleList([owner.conv1, owner.conv2])
        self.activations = nn.ModuleList([nn.GELU(), nn.GELU()])

    def forward(self, x):
        for convolution, activation in zip(self.convolutions, self.activations, strict=True):
            x = activation(convolution(x))
        return x.transpose(1, 2)


class Port:
    """A plant is a function that edits one of these."""

    def __init__(self, source):
        self.source, self.hp = source, source.hp
        folder = source.folder
        self.hf = deepcopy(sources.loaded(folder))
        self.extractor = sources.feature_extractor(folder)  # shared: replace it, do not edit it
        self.prompt, self.samples = sources.prompt_and_samples(source)
        self.fed = sources.fed_tokens(source)
        self.row_edits = {}  # by gate: a function of its [time, channels] rows, whose result the later stages read

        self.tower, self.text = self.hf.model.audio_tower, self.hf.model.language_model
        streams = self.hp.family.streams
        self.stem = Stem(self.tower.embedder if streams else self.tower)
        self.projector = self.hf.model.multi_modal_projector
        self.last_norm = {"enc": self.tower.norm if streams else self.tower.layer_norm, "dec": self.text.norm}
        self.blocks = {
            "enc": self._blocks("enc", self.tower, self.hp.encoder),
            "dec": self._blocks("dec", self.text, self.hp.decoder),
        }

    def _blocks(self, side, owner, stack):
        rotary = getattr(owner, "rotary_emb", None)
        time_embedding = getattr(self.hf.model, "time_embedding", None)
        return [
            Block(f"{side}.block.{number}", layer, stack, rotary, time_embedding, self.hp.delay)
            for number, layer in enumerate(owner.layers)
        ]

    def tensor(self, name):
        """The parameter that has this GGUF name."""
        entry = sources.entries(self.hp)[name]
        return self.hf.model.get_parameter(entry.hf.replace("language_model.model.", "language_model."))

    def log_mel(self):
        """As [frames, mels]."""
        options = {"sampling_rate": SAMPLE_RATE, "truncation": False, "padding": "longest", "return_tensors": "pt"}
        return self.extractor(self.samples, **options).input_features[0].T

    def run(self, until=None):
        """The gates up to this one, or all of them. Activations are [time, channels], the mel too."""
        gates = {}
        for gate, value in self._stages():
            gates[gate] = value.flatten(0, -2) if value.ndim > 2 else value
            if gate == until:
                break
        return gates

    def feed_own_tokens(self):
        """Decode greedily with no cache: each pass is fed the last one's tokens, and so settles at least one more."""
        audio = self.run(until=PROJECTED)[PROJECTED][None]
        for _ in range(len(self.fed)):
            chosen = dict(self._text_side(audio))[TOKENS]
            if torch.equal(chosen, self.fed):
                return
            self.fed = chosen

    def _gate(self, name, x):
        if name in self.row_edits:
            rows = self.row_edits[name](x.flatten(0, 1))
            x = rows.unflatten(0, (len(x), -1))
        yield name, x
        return x

    def _stack(self, side, x, last_gate):
        for block in self.blocks[side]:
            x = yield from self._gate(f"{block.name}.out", block(x))
        return (yield from self._gate(last_gate, self.last_norm[side](x)))

    def _audio_side(self):
        mel = yield from self._gate(MEL, self.log_mel()[None])
        if self.hp.family.streams:
            x = yield from self._gate(STEM, self.stem(mel.transpose(1, 2)))
        else:
            chunks = mel.reshape(-1, 2 * CHUNK_FRAMES, self.hp.mels)
            x = self.stem(chunks.transpose(1, 2)) + self.tower.embed_positions.weight
        x = yield from self._stack("enc", x, ENCODED)
        stacked = x.reshape(1, -1, self.hp.stacked_width)
        return (yield from self._gate(PROJECTED, self.projector(stacked)))

    def _text_side(self, audio):
        ids = torch.cat([self.prompt, self.fed])
        embedded = yield from self._gate(EMBEDDED, self.text.embed_tokens(ids[None]))
        if self.hp.family.streams:
            fused = embedded + audio
        else:
            fused = embedded.clone()
            fused[0, ids == self.hf.config.audio_token_id] = audio[0]
        x = yield from self._gate(FUSED, fused)
        x = yield from self._stack("dec", x, HIDDEN)
        logits = self.hf.lm_head(x[0, len(self.prompt) - 1 :])
        yield LOGITS, logits[0]
        tokens = logits.argmax(1)
        yield TOKENS, tokens[:-1] if self.hp.family.streams else tokens

    def _stages(self):
        audio = yield from self._audio_side()
        yield PROMPT, self.prompt
        yield from self._text_side(audio)
