"""Describes a plan's steps to a reader."""

from collections.abc import Collection, Sequence
from typing import Any

from fbgemm_gpu.deploy._plan.encode import Choice, Plan
from fbgemm_gpu.deploy._plan.steps import Arithmetic, Kind, Map

_RAISED = "; kept in higher precision for its error"


def summary(plan: Plan, choice: Choice, raised: Collection[Any], names: Sequence[str]) -> list[Any]:
    """For each pass its kind, name, precision, bytes and note. `names` are as in `Plan.parts`."""
    lines = []
    for members in plan.passes:
        step, length = members[0].step, members[0].length
        kind, name, precision, size, note = Kind(step.kind).name, "", "fp32", 0, str(step.size)
        if step.kind == Kind.lookup:
            tables = list(dict.fromkeys(own.step.op.table for own in members))
            name = tables[0].name + f" and {len(tables) - 1} more" * (len(tables) > 1)
            precision = ", ".join(dict.fromkeys(choice[table].precision for table in tables))
            size = sum(choice[table].data.nbytes for table in tables)
            rows = sum(table.feature.rows for table in tables)
            note = f"{rows:,} rows → {sum(own.step.size for own in members)}"
            if kept := [table.name for table in tables if table in raised]:
                note += f"{_RAISED}: {', '.join(kept)}"
        elif step.kind == Kind.linear:
            layer, stored = step.op, choice[step.op]
            kind += "+relu" * layer.relu
            name, precision, size = layer.name, stored.precision, stored.data.nbytes
            note = f"{length} × " * (length > 1) + "{1} → {0}".format(*layer.weight.shape)
            note += stored.note + _RAISED * (layer in raised)
        elif step.kind == Kind.load:
            name = names[plan.ports.index(step.op)]
        elif step.kind == Kind.store:
            name, note = names[len(plan.ports) + step.op], str(len(step.operands[0]))
        elif step.kind in (Kind.map, Kind.integer):
            kind = (Arithmetic if step.is_integer else Map)(step.op).name
        elif step.kind in (Kind.reduce, Kind.fold):
            kind, note = f"reduce by {Map(step.op).name}", f"{step.operands[0].size} → {step.size}"
        elif step.kind in (Kind.dots, Kind.mix):
            note = f"{step.operands[0].size} products → {step.size}"
        lines.append((kind, name, "int64" if step.is_integer else precision, size, note))
    return lines
