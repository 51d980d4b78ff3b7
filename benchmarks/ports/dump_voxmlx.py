"""Dump the gates of voxmlx, a port of Voxtral Realtime. Needs `pip install "mlx[cpu]" voxmlx`."""

from functools import partial

import mlx.core as mx
import voxmlx
from tap import Tap, make_parser, parse, watch, watch_module

TOKEN_MS = 80


def attach(tap, model):
    encoder = model.encoder
    decoder = model.language_model
    watch(model, "encode", lambda _, mel: tap.add("enc.mel.in", mel.T))
    tap.input("enc.embedder.out", encoder.layers[0])
    tap.encoder(encoder.layers, encoder.norm)
    tap.output("proj.out", model.adapter)
    tap.decoder(decoder.embed_tokens, decoder.layers, decoder.norm)
    watch_module(decoder, tap.add_logits)


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--delay-ms", type=int, choices=range(TOKEN_MS, 2401, TOKEN_MS), metavar="N")
    args = parse(parser)

    model, tokenizer, config = voxmlx.load_model(str(args.checkpoint))
    if args.dtype:
        model.set_dtype(getattr(mx, args.dtype))
    tap = Tap()
    attach(tap, model)

    # `transcribe` loads a model of its own, so it is handed the tapped one.
    voxmlx.load_model = lambda _: (model, tokenizer, config)
    # The port fixes the decoder's window at the published model's size.
    voxmlx.generate = partial(voxmlx.generate, sliding_window=config["sliding_window"])
    if args.delay_ms:
        # The prompt's builder is the only place where the port takes a delay.
        delay = args.delay_ms // TOKEN_MS
        voxmlx._build_prompt_tokens = partial(voxmlx._build_prompt_tokens, num_delay_tokens=delay)

    tokens = []
    watch(voxmlx, "generate", lambda ids, *_: tokens.extend(ids))
    text = voxmlx.transcribe(str(args.audio), str(args.checkpoint))
    tap.save(args.dump, tokens, text)


if __name__ == "__main__":
    main()
