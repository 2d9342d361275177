"""Takes the code out of a Jupyter notebook."""

from __future__ import annotations

import json
import re

MAGIC = re.compile(r"([ \t]*)(?:(?:\w+\s*=\s*)?(?:!(?!=)|%%?[a-z])|\?*[\w.]+\?+$)")
"""How a line starts that IPython runs itself: `!command`, `%magic` or `name?`."""
CELL_OF_PYTHON = re.compile(r"(?!\s*%%)|\s*%%(?:time|capture|prun|px|(?:write)?file\s.*\.py\b)")


def code_of(notebook: str) -> tuple[str, str]:
    """Return the code cells as one script, and their other lines, such as commands, each at its own line number."""
    try:
        cells = ["".join(cell["source"]) for cell in json.loads(notebook)["cells"] if cell["cell_type"] == "code"]
    except (KeyError, TypeError) as error:
        raise ValueError("it is not a notebook of format 4") from error
    python: list[str] = []
    commands: list[str] = []
    for cell in cells:
        is_python = CELL_OF_PYTHON.match(cell)
        continues = False
        for line in re.split(r"\r\n?|\n", cell):
            magic = MAGIC.match(line)
            is_a_command = bool(magic) or continues or not is_python
            placeholder = f"{magic[1]}pass" if magic and is_python and not continues else ""
            python.append(placeholder if is_a_command else line)
            commands.append(line if is_a_command else "")
            continues = is_a_command and line.endswith("\\")
    return "\n".join(python), "\n".join(commands)
