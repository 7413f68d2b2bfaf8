"""How measurements are reported."""

import math
from dataclasses import dataclass, field


@dataclass
class Report:
    """A table of measurements, and the targets that they are held to."""

    title: str
    rows: list = field(default_factory=list)
    targets: list = field(default_factory=list)

    def target(self, name, value, at_least=-math.inf, at_most=math.inf):
        goal = f">= {at_least}" if at_least > -math.inf else f"<= {at_most}"
        self.targets.append({"target": name, "measured": value, "goal": goal, "met": at_least <= value <= at_most})

    def __str__(self):
        return "\n\n".join([f"## {self.title}", *(table(rows) for rows in (self.rows, self.targets) if rows)])


def table(rows):
    def text(value):
        return f"{value:.{3 if abs(value) < 2 else 1}f}" if isinstance(value, float) else str(value)

    columns = list(dict.fromkeys(name for row in rows for name in row))
    lines = [columns, ["---"] * len(columns), *([text(row.get(name, "")) for name in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
