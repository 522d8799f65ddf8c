"""The examples on real weights. They download from Hugging Face, so they need TENSORWELD_MODEL_TESTS=1."""

import os
import runpy

import numpy as np
import pytest
from samples import ROOT

pytestmark = pytest.mark.skipif(
    os.environ.get("TENSORWELD_MODEL_TESTS") != "1", reason="set TENSORWELD_MODEL_TESTS=1 to download models"
)


def example(name, *packages):
    for package in ("huggingface_hub", "tokenizers", *packages):
        pytest.importorskip(package)
    return runpy.run_path(str(ROOT / "examples" / name))


def test_sentence_similarity_matches_onnx_runtime_without_padding():
    names = example("sentence_similarity.py", "onnx", "onnxruntime")
    from onnxruntime import InferenceSession

    encoder = names["Encoder"]()
    session = InferenceSession(names["hf_hub_download"](names["MODEL"], "onnx/model.onnx"))
    sentences = [*names["SENTENCES"], "A long day. " * 8]
    vectors = np.stack([encoder.embed(sentence) for sentence in sentences])
    for sentence, vector in zip(sentences, vectors, strict=True):
        ids = np.array([encoder.tokenizer.encode(sentence).ids])
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        mean = session.run(None, feeds)[0][0].mean(axis=0)
        np.testing.assert_allclose(vector, mean / np.linalg.norm(mean), atol=1e-5)
    assert "instrument" in sentences[1 + np.argmax(vectors[1:] @ vectors[0])]


def test_generated_text_matches_transformers():
    names = example("generate_text.py", "safetensors", "torch", "transformers")
    from transformers import AutoModelForCausalLM, AutoTokenizer

    weights, tokenizer = names["load_weights"](), AutoTokenizer.from_pretrained(names["MODEL"])
    model = AutoModelForCausalLM.from_pretrained(names["MODEL"])
    for text in ("My favourite thing about the city is", "Once"):
        prompt = tokenizer(text, return_tensors="pt")
        want = model.generate(**prompt, max_new_tokens=20, do_sample=False)[0].tolist()
        ids = prompt.input_ids[0].tolist()
        assert [*ids, *names["generate"](weights, ids, 20)] == want
