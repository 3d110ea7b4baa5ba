"""Read Excel workbooks.

python-calamine loads the workbook whole. Its cells are turned into text, so that `Sheet` finds the
header and the types by the same rules as for a CSV file.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from lcmd_dask.errors import LcmdError
from lcmd_dask.filesystem import Location
from lcmd_dask.io.files import local_path, translate_damage_errors
from lcmd_dask.io.headers import NumberedRow, find_named_header
from lcmd_dask.io.headings import quote_names
from lcmd_dask.io.sheets import HEAD_LINES, Sheet
from lcmd_dask.io.tables import Column


def _read_sheets(location: Location) -> dict[str, list[list[Any]]]:
    """Return the cells of each visible sheet. A merged cell is copied to each row it covers."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    sheets = {}
    with (
        local_path(location) as path,
        path.open("rb") as file,
        translate_damage_errors(location, "a workbook", CalamineError, IndexError),
    ):
        book = CalamineWorkbook.from_filelike(file)
        for name in (s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible):
            sheet = book.get_sheet_by_name(name, load_merged_cells=True)
            sheets[name] = cells = sheet.to_python(skip_empty_area=False)
            for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
                for row in cells[top + 1 : bottom + 1]:
                    row[left] = cells[top][left]
    return sheets


def _text_rows(cells: Sequence[list[Any]]) -> Iterator[NumberedRow]:
    """Yield the rows that are not blank as text, with their line numbers."""
    for line, row in enumerate(cells, start=1):
        # A workbook keeps whole numbers as floats, so 7.0 must become "7".
        texts = [str(int(c) if isinstance(c, float) and c.is_integer() else c) for c in row]
        while texts and not texts[-1].strip():
            texts.pop()
        if texts:
            yield line, texts


class WorkbookTable(Sheet):
    """The table in a workbook.

    This is the sheet with a recognised header or, if none has one, the sheet that is not empty. A
    workbook with several such sheets is refused.
    """

    def __init__(self, location: Location, wanted: Sequence[str], numbers: bool) -> None:
        sheets = _read_sheets(location)
        heads = {name: list(_text_rows(cells[:HEAD_LINES])) for name, cells in sheets.items()}
        headed = [name for name in heads if find_named_header(heads[name], wanted) is not None]
        names = headed or [name for name in sheets if sheets[name]]
        if len(names) > 1:
            raise LcmdError(
                f"{location}: has tables in the sheets {quote_names(names)}: keep only one"
            )
        self._cells = sheets[names[0]] if names else []
        super().__init__(str(location), wanted, numbers)

    def rows(self) -> Iterator[NumberedRow]:
        return _text_rows(self._cells)

    def read(self, position: int) -> Column:
        rows = self._cells[(self.first_line or 1) - 1 :]
        is_text = all(isinstance(row[position], str) for row in rows)
        return replace(super().read(position), declared_text=is_text)
