"""Facts of the tekken tokenizer, and the way GGUF spells its tokens."""

UNK, BOS, EOS, BEGIN_INST, END_INST, PAD = 0, 1, 2, 3, 4, 11
AUDIO, BEGIN_AUDIO, STREAMING_PAD, STREAMING_WORD, TRANSCRIBE = 24, 25, 32, 33, 34
CONTROL_TOKENS = 1000

# What `tokenizer.ggml.pre = tekken` stands for.
SPLIT_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# GPT-2's alphabet moves the bytes that do not print to the code points from 256 up.
_TO_ALPHABET = {byte: 256 + n for n, byte in enumerate([*range(33), *range(127, 161), 173])}
_FROM_ALPHABET = {letter: byte for byte, letter in _TO_ALPHABET.items()}


def spell(token: bytes) -> str:
    return token.decode("latin-1").translate(_TO_ALPHABET)


def unspell(token: str) -> bytes:
    return token.translate(_FROM_ALPHABET).encode("latin-1")
