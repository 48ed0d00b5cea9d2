"""Write a table for a spreadsheet, in which no text becomes a formula."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from headwise.system.errors import HeadwiseError
from headwise.system.files import open_output, write_atomically
from headwise.system.reading import BYTE_ORDER_MARK

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx")
FORMULA = re.compile(r"[=+\-@\t\r].", re.DOTALL)  # one of these signs alone stays text
SIGNED_NUMBER = re.compile(r"[+-]\d+([.,]\d+)?")
MAX_SHEET_ROWS = 2**20


def is_table_path(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() in TABLE_SUFFIXES


def validate_table_path(path: Path) -> None:
    if not is_table_path(path):
        raise HeadwiseError(
            f"-o must end in one of {', '.join(TABLE_SUFFIXES)}, not {path.name!r}."
        )


def write_table(path: Path, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Stream `rows` to `path`, atomically, in the format of its suffix."""
    suffix = path.suffix.lower()
    if suffix == ".xlsx":
        _write_workbook(path, columns, rows)
        return
    with open_output(path) as file:
        file.write(BYTE_ORDER_MARK)  # without it, Excel does not read UTF-8
        writer = csv.writer(file, delimiter="\t" if suffix == ".tsv" else ",")
        writer.writerow(columns)
        writer.writerows(map(_escape_formula, row) for row in rows)


def _write_workbook(path: Path, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """When a sheet is full, the rows continue in another."""
    import xlsxwriter

    with (
        write_atomically(path) as temporary_path,
        xlsxwriter.Workbook(temporary_path, {"constant_memory": True}) as workbook,
    ):
        sheet = _add_sheet(workbook, columns)
        row_index = 1
        for row in rows:
            if row_index == MAX_SHEET_ROWS:
                sheet = _add_sheet(workbook, columns)
                row_index = 1
            for column_index, value in enumerate(row):
                if isinstance(value, str):  # `write` would detect formulas and links
                    text = value.encode(errors="backslashreplace").decode()
                    sheet.write_string(row_index, column_index, text)
                elif value is not None:
                    sheet.write_number(row_index, column_index, value)
            row_index += 1


def _add_sheet(workbook: Any, columns: Sequence[str]) -> Any:
    sheet = workbook.add_worksheet()
    sheet.write_row(0, 0, columns)
    sheet.freeze_panes(1, 0)
    return sheet


def _escape_formula(value: Any) -> Any:
    is_formula = (
        isinstance(value, str) and FORMULA.match(value) and not SIGNED_NUMBER.fullmatch(value)
    )
    return f"'{value}" if is_formula else value
