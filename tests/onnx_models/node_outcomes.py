"""The node tests that do not pass, by a pattern of their names. Every other one must."""

import re

# Each pattern has a part of the error's message.
REFUSED = {
    r"bernoulli|training_dropout(_default)?(_mask)?$": "is random",
    r"image_decoder_": "it decodes files",
    r"tfidfvectorizer_": "it works on text",
    r"ai_onnx_ml_tree_ensemble_": "it is not implemented",
    r"scan_sum$": "supported from opset 9",
}

# ONNX Runtime gives another answer than these expect, and so do we.
AS_RUNTIME = {
    r"cast(like)?_FLOAT(16)?_to_U?INT[24]": "A float that is out of range wraps, where the test expects 0.",
    r"attention_4d_with_past_and_present_qk_matmul_bias_.d_mask_causal$": (
        "A hidden score is given as the least finite number, not as minus infinity."
    ),
    r"averagepool_1d_dilations_same_": "`SAME` padding does not allow for dilations.",
    r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "What `ceil_mode` adds to the padding is not counted."
    ),
}

# These are within a few roundings of the expected values, but not within the test's own tolerance.
ROUNDED = {
    r"logsoftmax_small_log_probability_.*_expanded(_ver18)?$": (
        "The graph computes `log(1 + tiny)`, which rounds to 0, but the test expects `tiny`. "
        "ONNX's own evaluator gives 0 too."
    ),
    r"dft_inverse(_opset19)?$": "Where the answer is 0, the test expects its own rounding error, 2e-7.",
    r"attention_4d_causal_fp16_expanded$": "Two `f16` values differ in the last two bits: our sums are kept in `f32`.",
}


def matching(table, name):
    """The pattern of the table that fits the test's name, if any does."""
    return next((pattern for pattern in table if re.match(f"test_(?:{pattern})", name)), None)
