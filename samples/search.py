"""Finds the sentences nearest in meaning to a query, with all-MiniLM-L6-v2 written in JAX."""

import argparse
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import irflow

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LAYERS, HEADS, LONGEST, BATCH = 6, 12, 256, 8
SENTENCES = [
    "Knead the dough, let it rise overnight, and bake it in a hot oven.",
    "A compute shader runs thousands of threads on the graphics card.",
    "The night train to Vienna leaves from platform nine.",
    "Tomatoes need full sun and regular watering.",
    "The central bank raised interest rates by a quarter of a point.",
    "Our cat sleeps on the radiator all winter.",
    "She scored twice in the second half of the final.",
    "Jupiter has four large moons that binoculars will show.",
]


def encode(weights, ids, mask):
    """A unit vector for each row of token ids: BERT, then the mean over the tokens that `mask` keeps."""

    def dense(x, name):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-12)
        return x * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    word, place, kind = (weights[f"embeddings.{n}_embeddings.weight"] for n in ("word", "position", "token_type"))
    x = norm(word[ids] + place[: ids.shape[1]] + kind[0], "embeddings")
    for layer in (f"encoder.layer.{n}" for n in range(LAYERS)):
        q, k, v = (
            dense(x, f"{layer}.attention.self.{n}").reshape(*ids.shape, HEADS, -1) for n in ("query", "key", "value")
        )
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
        attention = jax.nn.softmax(jnp.where(mask[:, None, None], scores, -1e9))
        mixed = jnp.einsum("bhqk,bkhd->bqhd", attention, v).reshape(x.shape)
        x = norm(x + dense(mixed, f"{layer}.attention.output.dense"), f"{layer}.attention.output")
        hidden = jax.nn.gelu(dense(x, f"{layer}.intermediate.dense"), approximate=False)
        x = norm(x + dense(hidden, f"{layer}.output.dense"), f"{layer}.output")
    total = (x * mask[..., None]).sum(1)
    return total / jnp.linalg.norm(total, axis=-1, keepdims=True)


class Embedder:
    def __init__(self, device):
        self.tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
        self.tokenizer.enable_truncation(LONGEST)
        # Each shape is compiled once, so lengths are rounded up to a few.
        self.tokenizer.enable_padding(pad_to_multiple_of=32)
        weights = load_file(hf_hub_download(MODEL, "model.safetensors"))
        self.weights = {name: device.put(array) for name, array in weights.items() if array.dtype == np.float32}
        self.encode = irflow.jit(encode, device)

    def tokens(self, sentences):
        rows = self.tokenizer.encode_batch(sentences)
        return np.int32([row.ids for row in rows]), np.bool_([row.attention_mask for row in rows])

    def __call__(self, sentences):
        filled = [*sentences, *[""] * (-len(sentences) % BATCH)]
        batches = [self.encode(self.weights, *self.tokens(filled[n : n + BATCH])) for n in range(0, len(filled), BATCH)]
        return np.concatenate(batches)[: len(sentences)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("query", nargs="?", default="How do I make bread?")
    parser.add_argument("--file", type=Path, help="sentences to search, one a line")
    parser.add_argument("--device", help="an index, or part of a device's name")
    options = parser.parse_args()
    sentences = options.file.read_text("utf-8").splitlines() if options.file else SENTENCES
    if not sentences:
        parser.error(f"{options.file} is empty")

    device = irflow.Device(options.device)
    embed = Embedder(device)
    [query] = embed([options.query])
    start = time.perf_counter()
    scores = embed(sentences) @ query
    elapsed = time.perf_counter() - start
    for n in np.argsort(-scores)[:3]:
        print(f"{scores[n]:6.3f}  {sentences[n]}")
    print(f"{len(sentences) / elapsed:.1f} sentences/s on {device.name}")


if __name__ == "__main__":
    main()
