"""`draw()`: each program's pieces and cuts from top to bottom, beside a lane for each mode that shows what replays."""

import os
import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from cgbackend.passes.partition import Place
from cgbackend.passes.trace import BOUNDARIES, facts, launches, op_label
from cgbackend.program.interpret import Program
from cgbackend.report import explanation
from cgbackend.session import PROCESS

WIDTH, MARGIN, LINE, GAP, LANE = 860, 16, 15, 5, 76
COLUMNS = 82
"""The characters that fit in a row's box."""
LONGEST_PERIOD = 64
REPLAYED, PIECE, CUT, INK, FAINT = "#1f6fb2", "#dcebf7", "#fdeccf", "#1c1c1c", "#6b6b6b"


class Row(NamedTuple):
    title: str
    notes: tuple[str, ...]
    is_cut: bool
    is_captured: bool


@dataclass
class Panel:
    """Programs that look the same share one."""

    name: str
    rows: tuple[Row, ...]
    no_full: str | None
    sizes: dict[str, set[int]] = field(default_factory=dict)


def draw(path: str | os.PathLike[str], of: Any = None) -> None:
    """Write an SVG picture of what has run since the last `reset()`: of every model, or of one model or Runner."""
    target = Path(os.fspath(path).strip()).expanduser()
    if target.suffix.lower() != ".svg":
        raise ValueError(f"draw() writes SVG, so the path must end in .svg; got {str(target)!r}")
    panels = _panels(of)
    if not panels:
        raise RuntimeError("there is nothing to draw: no graph has been cut into pieces. Call the model first")
    canvas = _Canvas()
    for panel in panels:
        canvas.panel(panel)
    target.write_bytes(canvas.finish())


def _panels(of: Any) -> list[Panel]:
    panels: dict[tuple[str, tuple[Row, ...]], Panel] = {}
    for executor in PROCESS.counted(of).executors:
        no_full = executor.blocker and ": ".join(executor.blocker)
        for program in list(executor.variants.programs.values()):
            name, rows = f"{executor.name} on {executor.trace.device}", _rows(program)
            panel = panels.setdefault((name, rows), Panel(name, rows, no_full))
            for mode, sizes in explanation.captured_sizes([executor], program).items():
                panel.sizes.setdefault(mode, set()).update(sizes)
    return list(panels.values())


def _rows(program: Program) -> tuple[Row, ...]:
    rows, numbers = [], dict[int, int]()
    for stage in program.stages:
        nodes, cuts = stage.segment.nodes, explanation.cuts_at(stage)
        if facts(nodes[0]).kind in BOUNDARIES and cuts:
            rows.append(Row(f"Cut: {cuts[0][1]}", (cuts[0][0],), True, False))
            continue
        ops = Counter(op_label(node) for node in nodes if launches(node))
        if not ops and not cuts:  # only views
            continue
        number = numbers.setdefault(id(stage.code), len(numbers) + 1)
        how = "uncompiled" if stage.segment.place is Place.EAGER else "compiled"
        listed = ", ".join(f"{count} {name}" for name, count in ops.most_common(6)) + ", ..." * (len(ops) > 6)
        notes = (listed or "only views", *(f"Cut, since {cause}: {where}" for where, cause in cuts))
        rows.append(Row(f"Piece {number}: {ops.total()} ops, {how}", notes, bool(cuts), stage.captured))
    return tuple(rows)


def fold(rows: Sequence[Row]) -> list[tuple[Sequence[Row], int]]:
    """Runs of rows, each with the times that it comes in a row. The repeat that saves the most rows is taken."""
    runs: list[tuple[Sequence[Row], int]] = []
    start = 0
    while start < len(rows):
        best = rows[start : start + 1], 1
        for period in range(1, min(LONGEST_PERIOD, (len(rows) - start) // 2) + 1):
            run, times = rows[start : start + period], 1
            while rows[start + times * period : start + (times + 1) * period] == run:
                times += 1
            if (times - 1) * period > (best[1] - 1) * len(best[0]):
                best = run, times
        runs.append(best)
        start += len(best[0]) * best[1]
    return runs


class _Canvas:
    def __init__(self) -> None:
        self.svg = ElementTree.Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "font-family": "monospace"})
        self.svg.set("font-size", "12")
        self.add("rect", width="100%", height="100%", fill="white")
        self.y = MARGIN
        self.lines(["Each blue bar is one graph. Beside a gap between bars, the work runs uncaptured."], MARGIN, FAINT)

    def add(self, tag: str, text: str = "", /, **attributes: object) -> None:
        named = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
        # XML has no way to write most control characters. The library escapes all else.
        ElementTree.SubElement(self.svg, tag, named).text = "".join(c if c.isprintable() else "?" for c in text)

    def lines(self, lines: Sequence[str], x: int, color: str, weight: str = "normal") -> None:
        for line in lines:
            self.y += LINE
            self.add("text", line, x=x, y=self.y - 3, fill=color, font_weight=weight)

    def panel(self, panel: Panel) -> None:
        self.y += LINE
        self.lines(textwrap.wrap(panel.name[0].upper() + panel.name[1:], COLUMNS + 28), MARGIN, INK, "bold")
        notes = [explanation.captured_as(mode, sizes) for mode, sizes in panel.sizes.items()] or ["No live graph"]
        self.lines(textwrap.wrap(". ".join(filter(None, [*notes, panel.no_full])), COLUMNS + 28), MARGIN, FAINT)
        self.y += LINE + GAP
        for lane, mode in enumerate(("FULL", "PIECEWISE")):
            color = INK if mode in panel.sizes else FAINT
            self.add("text", mode, x=MARGIN + lane * LANE + LANE // 2, y=self.y - 6, fill=color, text_anchor="middle")
        top = self.y
        for rows, times in fold(panel.rows):
            first = self.y
            for row in rows:
                self.row(row, "PIECEWISE" in panel.sizes)
            if times > 1:
                x, last = WIDTH - MARGIN - 52, self.y - GAP
                self.add("path", d=f"M{x} {first}h6V{last}h-6", fill="none", stroke=INK)
                self.add("text", f"x {times}", x=x + 11, y=(first + last) // 2 + 4, fill=INK, font_weight="bold")
        if "FULL" in panel.sizes:
            self.bar(0, top)

    def row(self, row: Row, is_piecewise: bool) -> None:
        notes = [line for note in row.notes for line in textwrap.wrap(note, COLUMNS, break_on_hyphens=False)]
        top, left = self.y, MARGIN + 2 * LANE
        size = {"width": WIDTH - MARGIN - 58 - left, "height": (1 + len(notes)) * LINE + 2 * GAP}
        self.add("rect", x=left, y=top, rx=4, fill=CUT if row.is_cut else PIECE, **size)
        self.y += GAP
        self.lines([row.title], left + 8, INK, "bold")
        self.lines(notes, left + 8, INK)
        self.y += 2 * GAP
        if is_piecewise and row.is_captured:
            self.bar(1, top)

    def bar(self, lane: int, top: int) -> None:
        self.add("rect", x=MARGIN + lane * LANE + 26, y=top, width=24, height=self.y - GAP - top, rx=4, fill=REPLAYED)

    def finish(self) -> bytes:
        height = self.y + MARGIN
        self.svg.attrib |= {"width": str(WIDTH), "height": str(height), "viewBox": f"0 0 {WIDTH} {height}"}
        ElementTree.indent(self.svg)
        return ElementTree.tostring(self.svg, "utf-8", xml_declaration=True) + b"\n"
