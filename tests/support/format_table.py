"""The manual's table of formats, which has a row for each of the catalog's, in its order."""

import pathlib
import re

from fewbits._formats.catalog import CATALOG

PAGE = pathlib.Path(__file__).parents[2] / "docs" / "formats.md"
TABLE = re.compile(r"(?<=<!-- table of formats -->\n).*?(?=<!-- end of table -->)", re.DOTALL)


def tuned_in_the_manual():
    rows = TABLE.search(PAGE.read_text(encoding="utf-8"))[0].splitlines()[2:]
    return {key: row.split("|")[-2].strip() for key, row in zip(CATALOG, rows, strict=True)}
