"""When values die. A plan may run a step more than once, and each run begins a new life for its results."""

from tensorweld.ir.graph import Value
from tensorweld.plan.steps import Plan


def last_uses(plan: Plan) -> list[set[Value]]:
    """For each step, the operands and results that nothing after it reads before they are made again."""
    wanted = set(plan.results)
    dying = []
    for step in reversed(plan.steps):
        operands, results = step.operands, step.results
        dying.append({*operands, *results} - wanted)
        wanted.difference_update(results)
        wanted.update(operands)
    return dying[::-1]
