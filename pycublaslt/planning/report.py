"""A decision, explained for people."""

from collections.abc import Collection, Iterator

from ..problem.problem import Problem
from .candidates import accepting, lowered_slices, options
from .planner import Decision


def _rule_lines(problem: Problem) -> Iterator[str]:
    for index, option in enumerate(accepting(problem)):
        rank = "a later choice" if index else "its first choice"
        yield f"{option}: {option.reservation or rank}"


def report(decision: Decision, copied_lists: Collection[str], scratch_bytes: int) -> str:
    problem, choice, entry = decision.problem, decision.choice, decision.entry
    first, *later = lowered_slices(problem, choice)
    steps = [*map(str, first.prepare), str(choice), *map(str, first.finish)]
    if later:
        steps.append(f"repeated over {len(later) + 1} slices")
    steps[:0] = [f"stack the list {role}" for role in copied_lists if role != "out"]
    steps += ["copy to the list out"] * ("out" in copied_lists)
    sections = {
        "problem": [str(choice.arithmetic(problem))],
        "device": [f"{problem.device} ({problem.device.model})"],
        "route": [choice.route],
        "steps": steps,
        "scratch": [f"{scratch_bytes:,} bytes"],
        "source": [decision.source],
        "time": [f"{entry.microseconds:.1f} us at {entry.rows} rows, of {entry.timed} timed" if entry else "not timed"],
        "lost": list(entry.losers) if entry else [],
        "rule": list(_rule_lines(problem)),
        "declined": [f"{option}: {option.refusal}" for option in options(problem) if option.refusal],
    }
    return "\n".join(
        f"{'' if index else title:9}{line}" for title, lines in sections.items() for index, line in enumerate(lines)
    )
