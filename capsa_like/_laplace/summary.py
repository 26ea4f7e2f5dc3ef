"""The table of `LaplaceWrapper.summary`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Group:
    """One line of `summary`."""

    name: str
    structure: str
    parameters: int
    bytes: int
    precision: float | None


def table(groups: list[Group], sizes: dict[str, int]) -> str:
    """`sizes` holds those of all the model's parameters."""
    lines = [("parameters", "structure", "count", "memory", "prior precision")]
    for group in groups:
        precision = "" if group.precision is None else f"{group.precision:.3g}"
        lines.append((group.name, group.structure, f"{group.parameters:,}", _memory(group.bytes), precision))
    uncertain = sum(group.parameters for group in groups)
    lines.append(("all of these", "", f"{uncertain:,}", _memory(sum(group.bytes for group in groups)), ""))
    named = {word.strip(",") for group in groups for word in group.name.replace("+", " ").split()}
    if fixed := [name for name in sizes if name not in named]:
        others = f" and {len(fixed) - 2} more" if len(fixed) > 2 else ""
        count = sum(sizes[name] for name in fixed)
        lines.append((", ".join(fixed[:2]) + others, "held fixed: frozen, or not in layers", f"{count:,}", "", ""))
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    rows = (zip(line, "<<>>>", widths, strict=True) for line in lines)
    return "\n".join("  ".join(f"{cell:{side}{width}}" for cell, side, width in row).rstrip() for row in rows)


def _memory(count: int) -> str:
    return f"{count / 2**20:,.1f} MiB" if count >= 2**20 else f"{count / 2**10:,.1f} KiB"
