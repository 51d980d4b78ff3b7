"""One of transformers' blocks, with the same names for its parts in every stack."""

import torch
from torch import nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

ATTENTION = "through-mixer"


class Mixer(nn.Module):
    """Attention proper as a module, so that hooks can reach the rotated queries and keys."""

    def forward(self, queries, keys, values, mask, *, attention, **options):
        return sdpa_attention_forward(attention, queries, keys, values, mask, **options)


def _through_mixer(attention, *operands, **options):
    return attention.mixer(*operands, attention=attention, **options)


AttentionInterface.register(ATTENTION, _through_mixer)


class Block:
    """A plant may edit the modules, or replace `rotary`, `positions`, `visible`, `delay` or `wiring`."""

    def __init__(self, name, layer, stack, rotary, time_embedding, delay):
        self.name, self.layer, self.stack = name, layer, stack
        self.attention = layer.self_attn
        self.attention.config._attn_implementation = ATTENTION
        self.mixer = self.attention.mixer = Mixer()
        self.q, self.k, self.v = self.attention.q_proj, self.attention.k_proj, self.attention.v_proj

        self.gated = hasattr(layer, "mlp")
        self.out = self.attention.o_proj if self.gated else self.attention.out_proj
        self.ffn_first = layer.mlp.gate_proj if self.gated else layer.fc1
        self.ffn_last = layer.mlp.down_proj if self.gated else layer.fc2
        if name.startswith("enc"):
            self.norm_attn, self.norm_ffn = layer.self_attn_layer_norm, layer.final_layer_norm
        else:
            self.norm_attn, self.norm_ffn = layer.input_layernorm, layer.post_attention_layernorm

        self.ada = getattr(layer, "ada_rms_norm", None)
        self.time_embedding, self.delay = time_embedding, delay
        self.rotary = rotary  # None in the 2507 encoder, which has no mask either
        self.positions = lambda rows: rows
        self.visible = within(stack.window)
        self.wiring = Block.whole

    def __call__(self, x):
        return self.wiring(self, x)

    def whole(self, x):
        """transformers' own forward."""
        condition = {"t_cond": self._time()} if self.ada else {}
        return self.layer(x, **self._context(x), **condition)

    def attend(self, x):
        """The attention, without its norm or residual."""
        return self.attention(x, **self._context(x))[0]

    def feed_forward(self, x):
        """The FFN with any ada scale on its input, without its norm or residual."""
        if self.ada:
            x = x * (1 + self.ada(self._time()))
        if self.gated:
            return self.layer.mlp(x)
        return self.ffn_last(self.layer.activation_fn(self.ffn_first(x)))

    def _time(self):
        return self.time_embedding(torch.tensor([float(self.delay)]))[None]

    def _context(self, x):
        if self.rotary is None:
            return {"attention_mask": None}
        rows = torch.arange(x.shape[1])
        mask = self.visible(rows[:, None], rows[None, :])
        angles = self.rotary(x, self.positions(rows)[None])
        return {"attention_mask": mask[None, None], "position_embeddings": angles}


def within(window):
    """A causal mask, as a test on a query's row and a key's."""
    if window is None:
        return lambda query, key: key <= query
    return lambda query, key: (key <= query) & (query - key < window)
