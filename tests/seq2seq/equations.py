"""MEGA (Ma et al., 2023) and LightConv (Wu et al., 2019) in float64, for one source and one target.

A checkpoint calls a layer's self-attention or convolution "own".
This file shares no code with cplcore. "As its authors do" marks what is in their code, and not in their equations.
"""

import json
import math

import torch
from safetensors.torch import load_file


def silu(x):
    return x * x.sigmoid()


def softmax(scores):
    powers = (scores - scores.amax(-1, keepdim=True).detach()).exp()
    return powers / powers.sum(-1, keepdim=True)


def attention(q, k, v, bias=0.0):
    return softmax(q @ k.T / math.sqrt(q.shape[1]) + bias) @ v


def damped_average(x, alpha, delta, beta, eta):
    """Each channel is spread over a row of averages by beta, and gathered again by eta."""
    kept, h, outputs = 1 - alpha * delta, torch.zeros_like(beta), []
    for now in x:
        h = alpha * (beta * now[:, None]) + kept * h
        outputs.append((eta * h).sum(1))
    return torch.stack(outputs)


class _Translator:
    def __init__(self, folder, config):
        stored = load_file(folder / "model.safetensors")
        self.config, self.width = config, config["d_model"]
        self.weights = {name: weight.double().requires_grad_() for name, weight in stored.items()}

    def linear(self, name, x):
        return x @ self.weights[f"{name}.weight"].T + self.weights[f"{name}.bias"]

    def norm(self, name, x):
        centred = x - x.mean(1, keepdim=True)
        standard = centred / (centred.square().mean(1, keepdim=True) + 1e-5).sqrt()
        return standard * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def embed(self, side, tokens):
        return self.weights[f"model.{side}.embed_tokens.weight"][list(tokens)] * math.sqrt(self.width)

    def stack(self, side, tokens, encoded=None):
        x = self.embed(side, tokens)
        for number in range(self.config[f"{side}_layers"]):
            layer = f"model.{side}.layers.{number}"
            x = self.mix(layer, x, side)
            if side == "decoder":
                x = self.norm(f"{layer}.encoder_attn_layer_norm", self.read(layer, x, encoded))
            inner = self.activation(self.linear(f"{layer}.fc1", x))
            x = self.norm(f"{layer}.final_layer_norm", x + self.linear(f"{layer}.fc2", inner))
        return x

    def encode(self, source):
        return self.stack("encoder", source)

    def states(self, encoded, target):
        return self.stack("decoder", target, encoded)

    def logprobs(self, encoded, target):
        """[len(target), vocabulary]: of what follows each token."""
        logits = self.states(encoded, target) @ self.weights["model.decoder.embed_tokens.weight"].T
        return logits - logits.logsumexp(1, keepdim=True)


class _Mega(_Translator):
    activation = staticmethod(silu)

    def average(self, name, x, side):
        """As its authors do: a backward average in the encoder, a scale, a weighted copy of x, and a SiLU."""
        alpha, delta, beta, eta, omega = (
            self.weights[f"{name}.{part}"] for part in ("alpha", "delta", "beta", "eta", "omega")
        )
        factors = alpha.sigmoid(), delta.sigmoid(), beta, eta
        y = damped_average(x, *(factor[: self.width] for factor in factors))
        if side == "encoder":  # both directions count the token itself, as in their first release
            y = y + damped_average(x.flip(0), *(factor[self.width :] for factor in factors)).flip(0)
        return silu(y / math.sqrt(self.config["ema_dim"]) + omega * x)

    def relative_bias(self, name, queries, keys):
        middle = self.config["max_position_embeddings"] - 1
        indices = [[middle + key - query for key in range(keys)] for query in range(queries)]
        return self.weights[f"{name}.offset_bias"][torch.tensor(indices)]

    def mix(self, layer, x, side):
        name, averaged = f"{layer}.self_attn", self.average(f"{layer}.own.average", x, side)
        z = silu(self.linear(f"{name}.z_proj", averaged))
        kappa, mu = self.weights[f"{layer}.own.scales"], self.weights[f"{layer}.own.shifts"]
        bias = self.relative_bias(f"{layer}.own", len(x), len(x))
        if side == "decoder":
            bias = bias + torch.full_like(bias, -math.inf).triu(1)
        o = attention(kappa[0] * z + mu[0], kappa[1] * z + mu[1], silu(self.linear(f"{name}.v_proj", x)), bias)
        reset = silu(self.linear(f"{name}.reset_proj", averaged))
        update = self.linear(f"{name}.update_proj", averaged).sigmoid()
        candidate = silu(self.linear(f"{name}.skip_proj", averaged) + self.linear(f"{name}.out_proj", reset * o))
        return self.norm(f"{name}_layer_norm", update * candidate + (1 - update) * x)

    def read(self, layer, x, encoded):
        """As its authors do: the same gates without an average, and a bias by source position minus target position."""
        name, bias = f"{layer}.encoder_attn", self.relative_bias(f"{layer}.cross", len(x), len(encoded))
        k, v = self.linear(f"{name}.k_proj", encoded), silu(self.linear(f"{name}.v_proj", encoded))
        o = attention(self.linear(f"{name}.q_proj", x), k, v, bias)
        reset, update = silu(self.linear(f"{name}.reset_proj", x)), self.linear(f"{name}.update_proj", x).sigmoid()
        return update * silu(self.linear(f"{name}.out_proj", reset * o)) + (1 - update) * x


class _LightConv(_Translator):
    activation = staticmethod(torch.relu)

    def embed(self, side, tokens):
        """Add Vaswani et al.'s sinusoids, sines first. fairseq's have other frequencies, and count from 2."""
        rates = 10_000 ** (-torch.arange(0, self.width, 2).double() / self.width)
        angles = torch.arange(len(tokens))[:, None] * rates
        return super().embed(side, tokens) + torch.cat([angles.sin(), angles.cos()], 1)

    def mix(self, layer, x, side):
        linear, gate = self.linear(f"{layer}.conv.in_proj", x).chunk(2, 1)
        gated, head_weights = linear * gate.sigmoid(), softmax(self.weights[f"{layer}.own.window_logits"])
        (heads, window), outputs = head_weights.shape, []
        channel_weights = head_weights[[channel * heads // self.width for channel in range(self.width)]].unbind(1)
        rows, before = gated.unbind(), window - 1 if side == "decoder" else window // 2
        for position in range(len(x)):
            # What lies outside the sentence is zero, and keeps its share of the softmax.
            seen = enumerate(range(position - before, position - before + window))
            outputs.append(sum(channel_weights[tap] * rows[other] for tap, other in seen if 0 <= other < len(x)))
        return self.norm(f"{layer}.conv_layer_norm", x + self.linear(f"{layer}.conv.out_proj", torch.stack(outputs)))

    def read(self, layer, x, encoded):
        name, heads = f"{layer}.encoder_attn", self.config["decoder_attention_heads"]
        inputs = {"q": x, "k": encoded, "v": encoded}
        q, k, v = (self.linear(f"{name}.{part}_proj", rows).chunk(heads, 1) for part, rows in inputs.items())
        return x + self.linear(f"{name}.out_proj", torch.cat(list(map(attention, q, k, v)), 1))


def read_equations(folder):
    config = json.loads((folder / "config.json").read_text())
    return {"cpl_mega": _Mega, "cpl_lightconv": _LightConv}[config["model_type"]](folder, config)
