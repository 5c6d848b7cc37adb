"""Fine-tune distilgpt2 under the guard, then watch it explain a batch in which no token counts.

It needs the extra `symgraph[language]`, and downloads the model (350 MB) from the Hugging Face hub on first use. The
text is Python's own reference manual, as `help()` shows it. `--tiny` trains a small model on bytes, with no download.
`--precision` runs the matrix products in bfloat16, or in float16 with loss scaling. The weights stay in float32.
"""

import argparse
import json
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import symgraph
import symgraph.tensor as T


def download(name):
    """The weights by name, the number of attention heads, and a function from text to tokens."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    def file(filename):
        return str(Path(name, filename)) if Path(name).is_dir() else hf_hub_download(name, filename)

    stored = {key.removeprefix("transformer."): value for key, value in load_file(file("model.safetensors")).items()}
    # The file also holds each layer's causal mask, which is not a weight.
    weights = {key: value for key, value in stored.items() if not key.endswith((".attn.bias", ".attn.masked_bias"))}
    tokenizer = Tokenizer.from_file(file("tokenizer.json"))
    return weights, json.loads(Path(file("config.json")).read_text())["n_head"], lambda text: tokenizer.encode(text).ids


def random_weights(rng, layers, width, vocabulary, positions):
    """An untrained model, with the names and the layout of GPT-2's weights."""
    weights = {"wte.weight": rng.normal(0, 0.02, (vocabulary, width))}
    weights["wpe.weight"] = rng.normal(0, 0.02, (positions, width))
    for name in ["ln_f", *(f"h.{layer}.ln_{k}" for layer in range(layers) for k in (1, 2))]:
        weights[f"{name}.weight"], weights[f"{name}.bias"] = np.ones(width), np.zeros(width)
    sizes = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    for layer in range(layers):
        for name, (rows, columns) in sizes.items():
            weights[f"h.{layer}.{name}.weight"] = rng.normal(0, 0.02, (rows * width, columns * width))
            weights[f"h.{layer}.{name}.bias"] = np.zeros(columns * width)
    return {name: value.astype("float32") for name, value in weights.items()}


class GPT2:
    def __init__(self, weights, heads):
        self.parameters = {name: symgraph.shared(value, name) for name, value in weights.items()}
        self.heads, self.width = heads, weights["wte.weight"].shape[1]
        self.layers = sum(name.endswith("ln_1.weight") for name in weights)

    def linear(self, x, name):
        return T.dot(x, self.parameters[f"{name}.weight"]) + self.parameters[f"{name}.bias"]

    def layer_norm(self, x, name):
        centred = x - x.mean(axis=-1, keepdims=True)
        variance = (centred**2).mean(axis=-1, keepdims=True)
        normal = centred / T.sqrt(variance + 1e-5)
        return normal * self.parameters[f"{name}.weight"] + self.parameters[f"{name}.bias"]

    def attention(self, x, name):
        batch, length, size = x.shape[0], x.shape[1], self.width // self.heads
        mixed = self.linear(x, f"{name}.c_attn").reshape((batch, length, 3, self.heads, size))
        query, key, value = (mixed[:, :, k].dimshuffle(0, 2, 1, 3) for k in range(3))
        scores = T.matmul(query, key.dimshuffle(0, 1, 3, 2)) / size**0.5
        is_visible = T.arange(length)[:, None] >= T.arange(length)
        shares = T.nnet.softmax(T.switch(is_visible, scores, -np.inf), axis=-1)
        merged = T.matmul(shares, value).dimshuffle(0, 2, 1, 3).reshape((batch, length, self.width))
        return self.linear(merged, f"{name}.c_proj")

    def feed_forward(self, x, name):
        wide = self.linear(x, f"{name}.c_fc")
        gelu = 0.5 * wide * (1 + T.tanh((2 / np.pi) ** 0.5 * (wide + 0.044715 * wide**3)))
        return self.linear(gelu, f"{name}.c_proj")

    def block(self, x, layer):
        with symgraph.name_scope("attention"):
            x = x + self.attention(self.layer_norm(x, f"h.{layer}.ln_1"), f"h.{layer}.attn")
        with symgraph.name_scope("mlp"):
            return x + self.feed_forward(self.layer_norm(x, f"h.{layer}.ln_2"), f"h.{layer}.mlp")

    def loss(self, tokens, counts):
        """The mean surprise at each token after the first, weighted by `counts`."""
        given, wanted = tokens[:, :-1], tokens[:, 1:].flatten()
        table = self.parameters["wte.weight"]
        x = table[given] + self.parameters["wpe.weight"][: given.shape[1]]
        for layer in range(self.layers):
            with symgraph.name_scope(f"blocks.{layer}"):
                x = self.block(x, layer)
        with symgraph.name_scope("head"):
            logits = T.dot(self.layer_norm(x, "ln_f").reshape((-1, self.width)), table.T)
            surprise = -T.nnet.log_softmax(logits)[T.arange(wanted.shape[0]), wanted]
            return (surprise * counts.flatten()).sum() / counts.sum()


def adam(loss, parameters, rate, grad=T.grad):
    steps = symgraph.shared(np.float32(0), "steps")
    t = steps + 1
    updates = {steps: t}
    for parameter, gradient in zip(parameters, grad(loss, parameters), strict=True):
        shape = parameter.get_value(borrow=True).shape
        mean, square = (symgraph.shared(np.zeros(shape, "float32"), f"{parameter.name}.{k}") for k in "mv")
        with symgraph.name_scope(f"adam.{parameter.name}"):
            updates[mean] = 0.9 * mean + 0.1 * gradient
            updates[square] = 0.999 * square + 0.001 * gradient**2
            spread = T.sqrt(updates[square] / (1 - 0.999**t))
            updates[parameter] = parameter - rate * updates[mean] / (1 - 0.9**t) / (spread + 1e-8)
    return updates


def manual():
    return "\n".join(text for _, text in sorted(topics.items()))


def batch(rng, text, rows, length):
    starts = rng.integers(len(text) - length, size=(rows, 1))
    return text[starts + np.arange(length + 1)], np.ones((rows, length), "float32")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 on the hub, or a folder")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--rate", type=float, default=1e-4)
    parser.add_argument("--precision", choices=["float32", "bfloat16", "float16"], default="float32")
    args = parser.parse_args()

    symgraph.config.floatX = "float32"
    rng = np.random.default_rng(0)
    if args.tiny:
        weights, heads, encode = random_weights(rng, 2, 32, 256, args.length), 2, lambda text: list(text.encode())
    else:
        weights, heads, encode = download(args.model)
    if args.batch < 1 or not 1 <= args.length <= len(weights["wpe.weight"]):
        parser.error(f"--batch must be at least 1, and --length from 1 to {len(weights['wpe.weight'])}")
    model, text = GPT2(weights, heads), np.array(encode(manual()), "int32")
    del weights  # the model has its own copies

    tokens, counts = T.imatrix("tokens"), T.matrix("counts")
    loss, parameters = model.loss(tokens, counts), list(model.parameters.values())
    if args.precision != "float32":
        loss = symgraph.mixed_precision(loss, args.precision)
    scale = symgraph.LossScale() if args.precision == "float16" else None
    if scale is None:
        updates = adam(loss, parameters, args.rate)
    else:
        updates = scale.updates(adam(loss, parameters, args.rate, scale.grad))
    train = symgraph.function([tokens, counts], loss, updates=updates, mode="nanguard", name="train")
    for step in range(1, args.steps + 1):
        value = train(*batch(rng, text, args.batch, args.length))
        if step == 1 or step % max(args.steps // 10, 1) == 0:
            print(f"step {step}: loss {value:.4f}")
    if scale is not None:
        print(f"The loss scale is {scale.value.get_value():g}. Steps skipped for overflow: {scale.skips.get_value()}.")

    print("\nNow a batch that is all padding.\n")
    rows, ones = batch(rng, text, args.batch, args.length)
    try:
        train(rows, 0 * ones)
    except symgraph.NanGuardError as error:
        print(f"NanGuardError: {error}")


if __name__ == "__main__":
    main()
