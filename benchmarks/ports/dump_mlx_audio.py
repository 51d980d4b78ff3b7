"""Dump the gates of mlx-audio, for Voxtral Realtime or 2507.

Needs `pip install "mlx[cpu]" mlx-audio mistral-common`. For 2507 the port uses transformers' processor, and so torch.
"""

import json

import mlx.core as mx
import mlx_audio.lm.generate
import mlx_audio.stt
import mlx_audio.utils
from mlx_audio.stt.models.voxtral_realtime.streaming import StreamingConvStem
from mlx_audio.stt.utils import load_audio
from tap import Tap, given, make_parser, parse, watch, watch_module

FEED_SAMPLES = 1280
REALTIME_SIZES = ["dim", "n_layers", "n_heads", "n_kv_heads", "head_dim", "hidden_dim", "vocab_size", "sliding_window"]


def add_sizes(config, checkpoint):
    """The port looks for sizes under keys that the checkpoints lack, and falls back on the published models'."""
    if config["model_type"] == "voxtral_realtime":
        decoder = json.loads((checkpoint / "params.json").read_text())
        encoder = decoder["multimodal"]["whisper_model_args"]["encoder_args"]
        config["encoder_args"] = {name: encoder[name] for name in REALTIME_SIZES}
        config["decoder"] = {name: decoder[name] for name in REALTIME_SIZES}
    else:
        encoder = config["audio_config"]
        encoder["d_model"] = encoder["hidden_size"]
        encoder["encoder_layers"] = encoder["num_hidden_layers"]
        encoder["encoder_attention_heads"] = encoder["num_attention_heads"]
        encoder["encoder_ffn_dim"] = encoder["intermediate_size"]


def load(checkpoint, dtype):
    def cast(weights, *_):
        for name in weights:
            weights[name] = weights[name].astype(getattr(mx, dtype))

    watch(mlx_audio.utils, "load_config", add_sizes)
    if dtype:
        # The port derives its ada scales while it loads, so a cast after that would miss them.
        watch(mlx_audio.utils, "load_weights", cast)
    return mlx_audio.stt.load(checkpoint)


def attach_realtime(tap, model):
    encoder = model.encoder
    decoder = model.decoder
    tap.input("enc.embedder.out", encoder.transformer_layers[0])
    tap.encoder(encoder.transformer_layers, encoder.transformer_norm)
    tap.output("proj.out", encoder.audio_language_projection_2)
    tap.decoder(decoder.tok_embeddings, decoder.layers, decoder.norm)
    watch(decoder, "logits", tap.add_logits)


def dump_realtime(model, args):
    tap = Tap()
    attach_realtime(tap, model)
    watch(model.encoder, "conv_stem", lambda _, mel: tap.add("enc.mel.in", mel.T))
    tokens = []
    watch(model, "_next_token_mx", lambda token, *_: tokens.append(token.item()))

    options = given(transcription_delay_ms=args.delay_ms, max_tokens=args.max_tokens)
    result = model.generate(str(args.audio), **options)
    tap.save(args.dump, tokens, result.text)


def dump_realtime_stream(model, args):
    tap = Tap()
    attach_realtime(tap, model)
    watch(StreamingConvStem, "step", lambda _, stem, mel: tap.add("enc.mel.in", mel.T))

    # `generate(stream=True)` streams only the text. A session takes the audio in pieces too.
    options = given(transcription_delay_ms=args.delay_ms, max_tokens=args.max_tokens)
    session = model.create_streaming_session(**options)
    samples = load_audio(str(args.audio))
    deltas = []
    for start in range(0, len(samples), FEED_SAMPLES):
        session.feed(samples[start : start + FEED_SAMPLES])
        deltas += session.step()
    session.close()
    while not session.done:
        deltas += session.step()
    tap.save(args.dump, session.generated, "".join(deltas), stream=True)


def dump_2507(model, args):
    tap = Tap()
    encoder = model.audio_tower
    decoder = model.language_model.model
    tap.input("enc.mel.in", encoder.conv1)
    tap.encoder(encoder.layers, encoder.layer_norm)
    tap.output("proj.out", model.multi_modal_projector)
    tap.decoder(decoder.embed_tokens, decoder.layers, decoder.norm)
    watch_module(model.language_model, tap.add_logits)

    # The port drops the id that stops it, so the ids are taken from the loop beneath.
    tokens = []
    generate_step = mlx_audio.lm.generate.generate_step

    def watched_steps(**kwargs):
        for token, logprobs in generate_step(**kwargs):
            tokens.append(token)
            yield token, logprobs

    mlx_audio.lm.generate.generate_step = watched_steps

    options = given(language=args.language, max_tokens=args.max_tokens)
    result = model.generate(str(args.audio), **options)
    tap.save(args.dump, tokens, result.text, prompt_only=True)


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--delay-ms", type=int, help="Realtime")
    parser.add_argument("--stream", action="store_true", help="Realtime: feed 80 ms at a time")
    parser.add_argument("--language", help="2507: the port's default is en")
    parser.add_argument("--max-tokens", type=int)
    args = parse(parser)

    model = load(args.checkpoint, args.dtype)
    realtime = model.config.model_type == "voxtral_realtime"
    if realtime and args.language:
        parser.error("--language is for 2507")
    if not realtime and (args.stream or args.delay_ms):
        parser.error("--stream and --delay-ms are for Realtime")

    if not realtime:
        dump_2507(model, args)
    elif args.stream:
        dump_realtime_stream(model, args)
    else:
        dump_realtime(model, args)


if __name__ == "__main__":
    main()
