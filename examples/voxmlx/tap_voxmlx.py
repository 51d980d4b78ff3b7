"""Runs voxmlx on one clip and dumps its gates. Usage: MODEL AUDIO DUMP"""

import sys

import voxmlx
from voxgate_tap import Tap, watch

checkpoint, audio, dump = sys.argv[1:]
model, tokenizer, _ = voxmlx.load_model(checkpoint)
encoder = model.encoder
decoder = model.language_model

tap = Tap(dump)
watch(encoder, lambda _, mel: tap.rows("enc.mel.in", mel.T))
tap.input("enc.embedder.out", encoder.layers[0])
for n, layer in enumerate(encoder.layers):
    tap.output(f"enc.block.{n}.out", layer)
tap.output("enc.out", encoder.norm)
tap.output("proj.out", model.adapter)
tap.output("dec.token_emb", decoder.embed_tokens)
tap.input("dec.audio_injected", decoder)
for n, layer in enumerate(decoder.layers):
    tap.output(f"dec.block.{n}.out", layer)
tap.output("dec.out_before_head", decoder.norm)
watch(decoder, lambda logits, *_: tap.logits(logits))

prompt, delay = voxmlx._build_prompt_tokens(tokenizer)
tokens = voxmlx.generate(model, audio, prompt, delay, eos_token_id=tokenizer.eos_id)
tap.ids("prompt.ids", prompt)
tap.ids("tokens", tokens)
tap.text(tokenizer.decode(tokens, voxmlx.SpecialTokenPolicy.IGNORE))
