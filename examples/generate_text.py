"""Continues a text greedily with distilgpt2, whose forward step is plain NumPy under `tw.jit`.

    pip install huggingface_hub safetensors tokenizers
    python examples/generate_text.py "My favourite thing about the city is" --tokens 30

The key-value cache has a fixed size and is updated in place, so one compiled step serves every token.
The first run downloads the model (350 MB) from Hugging Face.
"""

import argparse
from collections.abc import Iterator

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from tokenizers import Tokenizer

import tensorweld as tw

MODEL = "distilbert/distilgpt2"
LAYERS, HEADS, HEAD_WIDTH = 6, 12, 64
END_OF_TEXT = 50256
CONTEXT = 128  # Tokens in the cache. The model allows up to 1024.

Weights = dict[str, np.ndarray]
Cache = list[tuple[np.ndarray, np.ndarray]]  # The keys and values of each layer.


def load_weights() -> Weights:
    path, weights = hf_hub_download(MODEL, "model.safetensors"), {}
    for name in safe_open(path, "np").offset_keys():
        array = safe_open(path, "np").get_tensor(name)  # If kept open, the file would stay in memory too.
        is_dense = ".c_" in name  # With a row for each output, such a matrix is read in order.
        weights[name.removeprefix("transformer.")] = np.ascontiguousarray(array.T) if is_dense else array
    return {name: array for name, array in weights.items() if not name.endswith(".attn.bias")}


def gelu(x: np.ndarray) -> np.ndarray:
    return 0.5 * x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x)))


@tw.jit
def step(weights: Weights, cache: Cache, token: np.int64, position: np.int64) -> np.ndarray:
    """Adds one token to the cache, and returns the likeliest next one.

    As arguments, the weights are read where they are. Constants would be copied, and packed.
    """

    def norm(x: np.ndarray, name: str) -> np.ndarray:
        standard = (x - x.mean()) / np.sqrt(x.var() + 1e-5)
        return standard * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def dense(x: np.ndarray, name: str) -> np.ndarray:
        return weights[f"{name}.weight"] @ x + weights[f"{name}.bias"]

    x = weights["wte.weight"][token] + weights["wpe.weight"][position]
    seen = np.arange(CONTEXT) <= position
    for layer, (keys, values) in enumerate(cache):
        name = f"h.{layer}"
        q, k, v = dense(norm(x, f"{name}.ln_1"), f"{name}.attn.c_attn").reshape(3, HEADS, HEAD_WIDTH)
        keys[position], values[position] = k, v
        scores = np.where(seen, np.einsum("hd,thd->ht", q, keys) / HEAD_WIDTH**0.5, -np.inf)
        powers = np.exp(scores - scores.max(axis=1, keepdims=True))
        mixed = np.einsum("ht,thd->hd", powers / powers.sum(axis=1, keepdims=True), values)
        x = x + dense(mixed.reshape(-1), f"{name}.attn.c_proj")
        x = x + dense(gelu(dense(norm(x, f"{name}.ln_2"), f"{name}.mlp.c_fc")), f"{name}.mlp.c_proj")
    return np.argmax(weights["wte.weight"] @ norm(x, "ln_f"))


def empty_cache() -> Cache:
    shape = (CONTEXT, HEADS, HEAD_WIDTH)
    return [(np.zeros(shape, np.float32), np.zeros(shape, np.float32)) for _ in range(LAYERS)]


def generate(weights: Weights, prompt: list[int], count: int) -> Iterator[int]:
    """Up to `count` more tokens. With the prompt, they must fit in CONTEXT."""
    cache, tokens = empty_cache(), list(prompt)
    for position in range(len(prompt) + count - 1):
        likeliest = int(step(weights, cache, np.int64(tokens[position]), np.int64(position)))
        if position == len(tokens) - 1:
            if likeliest == END_OF_TEXT:
                return
            tokens.append(likeliest)
            yield likeliest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prompt", nargs="?", default="My favourite thing about the city is")
    parser.add_argument("--tokens", type=int, default=30, help="how many to add")
    options = parser.parse_args()
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    prompt = tokenizer.encode(options.prompt).ids or [END_OF_TEXT]
    if len(prompt) + options.tokens > CONTEXT:
        parser.error(f"{len(prompt)} tokens of prompt and {options.tokens} more do not fit in {CONTEXT}")
    print(options.prompt + tokenizer.decode(list(generate(load_weights(), prompt, options.tokens))).rstrip())


if __name__ == "__main__":
    main()
