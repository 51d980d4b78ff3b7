"""Ways in which right ports differ from the reference. Each is accepted, with a line that says so."""

from enum import StrEnum


class Convention(StrEnum):
    # In what a port dumps.
    MEL_BY_FRAME = "The mel is stored as [frames, mels], as its shape says."
    ROPE_PAIRS = "q and k are in the order for RoPE on adjacent pairs, as in Mistral's own files."
    FIRST_CHUNKS = "Only the first chunks of the audio were dumped, and were compared."
    PROMPT_ONLY = "Only the prompt's positions were dumped, and were compared."
    LOGIT_ROWS_ONLY = "Only the positions that give logits were computed. No token depends on the others."
    LAST_POSITION_UNRUN = "The last position was not run, as in transformers' generate. No token depends on it."
    LAST_POSITION_TOKEN = "The last position's token was emitted too. It follows the audio's end, and was judged."
    STOPS_AT_EOS = "Decoding stops at EOS, as in transformers' generate."
    AUDIO_ENDS_WITH_TOKENS = "The encoder ran only as far as decoding went."
    STATED_STOP = "The port states that it cut its output short."
    CONTROL_IDS_KEPT = "This engine is known to print control ids in a 2507 text. Stand-ins generate many."
    OWN_RESAMPLER = "The port resampled by itself, so its mel is held only to what any good resampler gives."
    # In how it computes. These are imitated only for a gate that fails without them.
    DIRECT_DFT = "The mel comes from a direct DFT with float32 angles."
    SHORT_BATCHES = "Attention is summed in F16 outside decoding steps too, as ggml does in any short batch."
    SECOND_PASS = "The decoder's blocks were dumped from another pass than the one that gave the logits and tokens."

    @property
    def id(self) -> str:
        return self.name.lower().replace("_", "-")
