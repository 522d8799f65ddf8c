"""Quantizes MiniLM and ResNet-50, and measures their size, speed and accuracy against our own float32.

    pip install huggingface_hub tokenizers pillow scikit-image
    python benchmarks/quantized_models.py FOLDER [--threads N] [--mode MODE] [--only NAME] [--layers]

FOLDER holds minilm_128/model.onnx and resnet50/model.onnx, as onnx_models.py --folder leaves them. The
sentences come from Python's own help texts and the photos from scikit-image. Calibration sees other ones.
"""

import argparse
import re
import tempfile
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import tensorweld as tw

Batch = dict[str, np.ndarray]

PHOTOS = ["astronaut.png", "coffee.png", "motorcycle_left.png", "ihc.png", "camera.png", "coins.png"]
OTHER_PHOTOS = ["chelsea.png", "rocket.jpg", "hubble_deep_field.jpg", "retina.jpg", "brick.png", "grass.png"]


def sentences() -> list[str]:
    text = " ".join(" ".join(topics.values()).split())
    found = sorted(set(re.findall(r"(?<=\. )[A-Z][a-z]* [a-zA-Z ,-]{30,300}\.", text)))
    return [found[at] for at in np.random.default_rng(0).permutation(len(found))]


def tokenized(texts: list[str], length: int) -> list[Batch]:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    tokenizer.enable_padding(length=length)
    tokenizer.enable_truncation(length)
    names = "input_ids", "attention_mask", "token_type_ids"
    encoded = (np.array([[x.ids], [x.attention_mask], [x.type_ids]]) for x in tokenizer.encode_batch(texts))
    return [dict(zip(names, arrays, strict=True)) for arrays in encoded]


def crops(names: list[str]) -> Iterator[tuple[np.ndarray]]:
    """Four of each photo, normalised as for ImageNet."""
    from PIL import Image

    folder = Path(find_spec("skimage").origin).parent / "data"
    for name in names:
        pixels = np.asarray(Image.open(folder / name).convert("RGB").resize((288, 288))) / 255
        pixels = ((pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).astype(np.float32)
        for top, left in (0, 0), (0, 64), (64, 0), (64, 64):
            yield (pixels[None, top : top + 224, left : left + 224].transpose(0, 3, 1, 2),)


def cosine(x: np.ndarray, y: np.ndarray) -> float:
    return float(np.vdot(x, y) / np.linalg.norm(x) / np.linalg.norm(y))


def quantized(path: Path, calibration: list, mode: str) -> tuple[tw.Program, tw.Program]:
    original, start = tw.load(path), time.perf_counter()
    small = tw.quantize(original, calibration, mode=mode)
    seconds = time.perf_counter() - start
    with tempfile.TemporaryDirectory() as folder:
        small.save(saved := Path(folder) / "model.tw")
        after, before = saved.stat().st_size, sum(x.stat().st_size for x in path.parent.glob("model.onnx*"))
    size = f"{after / 1e6:.1f} MB, {after / before:.1%} of the size"
    print(f"{path.parent.name}: quantized in {seconds:.0f} s to {size}")
    return original, small


def race(models: list[tw.Executable], *arrays: np.ndarray, **named: np.ndarray) -> str:
    """They take turns of a few calls each, so that each finds its own weights in the cache."""
    least = [np.inf, np.inf]
    for _ in range(12):
        for at, model in enumerate(models):
            for _ in range(4):
                start = time.perf_counter()
                model(*arrays, **named)
                least[at] = min(least[at], time.perf_counter() - start)
    return f"{least[0] * 1e3:.2f} -> {least[1] * 1e3:.2f} ms, {least[0] / least[1]:.2f} times as fast"


def minilm(options: argparse.Namespace) -> None:
    texts = sentences()
    calibration, unseen = texts[:64], texts[64:164]
    data = tokenized(calibration[:32], 16) + tokenized(calibration[32:], 128)
    programs = quantized(options.folder / "minilm_128" / "model.onnx", data, options.mode)
    models = [tw.compile(program, threads=options.threads) for program in programs]
    for length in 16, 128:
        batches = tokenized(unseen, length)
        pooled = [[model(**x)[0][x["attention_mask"] > 0].mean(0) for x in batches] for model in models]
        cosines = list(map(cosine, *pooled))
        speed = race(models, **batches[0])
        print(f"  {length:3} tokens: {speed}; cosine {np.mean(cosines):.4f} (least {min(cosines):.4f})")
    if options.layers:
        print(tw.compare(*programs, batches[:8], threads=options.threads))


def resnet50(options: argparse.Namespace) -> None:
    programs = quantized(options.folder / "resnet50" / "model.onnx", list(crops(PHOTOS)), options.mode)
    models = [tw.compile(program, threads=options.threads) for program in programs]
    batches = list(crops(OTHER_PHOTOS))
    old, new = ([model(*batch)[0] for batch in batches] for model in models)
    same = sum(x.argmax() == y.argmax() for x, y in zip(old, new, strict=True))
    agreement = f"cosine {np.mean(list(map(cosine, old, new))):.4f}; same class for {same} of {len(old)}"
    print(f"  {race(models, *batches[0])}; {agreement}")
    if options.layers:
        print(tw.compare(*programs, batches[::4], threads=options.threads))


def main() -> None:
    models = {"minilm": minilm, "resnet50": resnet50}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--mode", default="auto")
    parser.add_argument("--only", choices=models)
    parser.add_argument("--layers", action="store_true", help="also print the report on each layer")
    options = parser.parse_args()
    for name in [options.only] if options.only else models:
        models[name](options)


if __name__ == "__main__":
    main()
