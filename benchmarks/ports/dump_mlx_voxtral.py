"""Dump the gates of mlx-voxtral, a port of Voxtral 2507. Needs `pip install "mlx[cpu]" mlx-voxtral`."""

import mlx.core as mx
from mlx_voxtral import VoxtralProcessor, load_voxtral_model
from tap import Tap, given, make_parser, parse, watch_module


def attach(tap, model):
    encoder = model.audio_tower
    decoder = model.language_model
    tap.input("enc.mel.in", encoder.conv1)
    tap.encoder(encoder.layers, encoder.layer_norm)
    tap.output("proj.out", model.multi_modal_projector)
    tap.decoder(model.embed_tokens, decoder.layers, decoder.norm)
    watch_module(model.lm_head, tap.add_logits)


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--language")
    parser.add_argument("--max-tokens", type=int)
    parser.add_argument("--repetition-penalty", type=float, help="the port's default is 1.2, and 1 turns it off")
    # These are the defaults of the port's own command, whose calls are made below.
    parser.set_defaults(dtype="bfloat16", language="en", max_tokens=1024)
    args = parse(parser)

    model, _ = load_voxtral_model(args.checkpoint, dtype=getattr(mx, args.dtype))
    processor = VoxtralProcessor.from_pretrained(str(args.checkpoint))
    tap = Tap()
    attach(tap, model)

    # The method's name is the port's own spelling.
    request = processor.apply_transcrition_request(str(args.audio), language=args.language)
    options = given(max_new_tokens=args.max_tokens, repetition_penalty=args.repetition_penalty)
    ids = model.generate(request.input_ids, request.input_features, **options)
    tokens = ids[0, request.input_ids.shape[1] :]
    text = processor.decode(tokens, skip_special_tokens=True)
    tap.save(args.dump, tokens.tolist(), text, prompt_only=True)


if __name__ == "__main__":
    main()
