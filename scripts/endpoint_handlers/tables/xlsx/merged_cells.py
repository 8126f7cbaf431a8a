"""Cells that are merged over several rows. A workbook stores their value in the first row only."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO
from xml.parsers import expat

from openpyxl.worksheet.cell_range import CellRange

from endpoint_handlers.tables.header import Cells, filled


def find_merged(sheet_xml: BinaryIO) -> list[CellRange]:
    """They are listed after the last row, and openpyxl gives them only with every cell loaded."""
    ranges = []

    def start(tag: str, attributes: dict[str, str]) -> None:
        if tag.endswith("mergeCell"):
            ranges.append(CellRange(attributes["ref"]))

    parser = expat.ParserCreate()
    parser.StartElementHandler = start
    parser.ParseFile(sheet_xml)
    return ranges


def filled_down(
    rows: Iterable[tuple[int, Cells]], ranges: Iterable[CellRange]
) -> Iterator[tuple[int, Cells]]:
    """Each row gets the value in the range's first column, unless it has nothing of its own."""
    starting = defaultdict(list)
    for one in ranges:
        starting[one.min_row].append(one)
    above: dict[int, tuple[int, Any]] = {}  # by a column's index: the last row, and the value
    for number, cells in rows:
        above = {index: merged for index, merged in above.items() if number <= merged[0]}
        if above and filled(cells):
            cells = [*cells, *[None] * (max(above) + 1 - len(cells))]
            for index, (_, value) in above.items():
                cells[index] = value
        for one in starting.get(number, ()):
            if one.min_col <= len(cells):
                above[one.min_col - 1] = one.max_row, cells[one.min_col - 1]
        yield number, cells
