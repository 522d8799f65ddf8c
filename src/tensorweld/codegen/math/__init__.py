"""Math functions of f32 and f64 as loop-IR expressions, within 3 ULP over their whole domain.

A lane's result depends on the target, but never on the lane count or on the other lanes.

A function in `exact`, `exponential` or `trigonometry` that has the name of an `Fn` is the code for it.
"""
