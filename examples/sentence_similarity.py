"""Ranks sentences by how close they are in meaning to a query, with MiniLM's ONNX export.

    pip install onnx huggingface_hub tokenizers
    python examples/sentence_similarity.py "How do I bake bread?" "Knead the dough." "The train is late."

The first run downloads the model (90 MB) from Hugging Face.
"""

import argparse

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import tensorweld as tw

MODEL = "Xenova/all-MiniLM-L6-v2"
MOST_TOKENS = 256
SENTENCES = (
    "A man is playing a guitar.",
    "The stock market fell sharply today.",
    "Someone strums a musical instrument.",
    "A cat sleeps on the sofa.",
)


class Encoder:
    def __init__(self) -> None:
        self.tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(MOST_TOKENS)
        self.model = tw.compile(tw.load(hf_hub_download(MODEL, "onnx/model.onnx")))

    def embed(self, sentence: str) -> np.ndarray:
        """The mean of the tokens' vectors, scaled to a length of 1."""
        ids = np.array([self.tokenizer.encode(sentence).ids], np.int64)
        mask, segments = np.ones_like(ids), np.zeros_like(ids)
        (vectors,) = self.model(input_ids=ids, attention_mask=mask, token_type_ids=segments)
        mean = vectors[0].mean(axis=0)
        return mean / np.linalg.norm(mean)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("query", nargs="?", default=SENTENCES[0])
    parser.add_argument("sentences", nargs="*", default=SENTENCES[1:])
    options = parser.parse_args()
    encoder = Encoder()
    query = encoder.embed(options.query)
    scored = [(float(encoder.embed(sentence) @ query), sentence) for sentence in options.sentences]
    print(options.query)
    for score, sentence in sorted(scored, reverse=True):
        print(f"{score:6.3f}  {sentence}")


if __name__ == "__main__":
    main()
