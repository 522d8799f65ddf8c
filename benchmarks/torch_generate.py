"""Times a Hugging Face model's `generate` with its default cache, eagerly and through `torch.compile`.

    python benchmarks/torch_generate.py [--model distilbert/distilgpt2] [--freeze]

The prompts have different lengths, and the cache grows at each step. It fails unless the tokens are eager
mode's, there are at most four compilations, and the compiled model is the faster. The weights are downloaded
from Hugging Face.
"""

import argparse
import sys
import time

import torch
import transformers

from tensorweld.driver.variants import Variants

MOST_COMPILATIONS = 4
STORY = """A lighthouse keeper on a small island wrote in her diary every night. She noted the wind, the
ships that passed, the birds that rested on the rail, and the state of the lamp. One winter a storm cut her
off for three weeks, and when the supply boat came at last, its captain found that she had"""
WORDS = (7, 19, 4, 55, 31, 12)  # Of each prompt. The first two are enough for all the compilations.


def count_compilations():
    """A list that gets the seconds of each."""
    seconds, make = [], Variants.make

    def timed(*arguments):
        start = time.perf_counter()
        variant = make(*arguments)
        seconds.append(time.perf_counter() - start)
        return variant

    Variants.make = timed
    return seconds


def generate(model, prompts, count):
    """The tokens, and the seconds that they took."""
    start, options = time.perf_counter(), {"max_new_tokens": count, "min_new_tokens": count}
    tokens = [model.generate(**x, **options, do_sample=False, pad_token_id=0).tolist() for x in prompts]
    return tokens, time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate for each prompt")
    parser.add_argument("--freeze", action="store_true", help="compile the weights in")
    arguments = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).eval()
    prompts = [tokenizer(" ".join(STORY.split()[:count]), return_tensors="pt") for count in WORDS]
    total, compilations = arguments.tokens * len(prompts), count_compilations()

    generate(model, prompts[:2], 4)
    wanted, eager = generate(model, prompts, arguments.tokens)
    options = {"fallback": False, "freeze": arguments.freeze}
    model.forward = torch.compile(model.forward, backend="tensorweld", options=options)
    _, warming = generate(model, prompts[:2], 4)
    got, ours = generate(model, prompts, arguments.tokens)

    print(f"eager       {total / eager:6.1f} tokens a second")
    print(f"tensorweld  {total / ours:6.1f} tokens a second, which is {eager / ours:.2f} times as many")
    each = ", ".join(f"{x:.1f}" for x in compilations)
    print(f"{len(compilations)} compilations took {sum(compilations):.1f} s ({each})")
    print(f"the first two prompts took {warming:.1f} s, with those and PyTorch's tracing")
    if got != wanted:
        sys.exit("the tokens differ from eager mode's")
    if len(compilations) > MOST_COMPILATIONS or ours >= eager:
        sys.exit("it is compiled too often, or is no faster than eager mode")


if __name__ == "__main__":
    main()
