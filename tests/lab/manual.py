"""The code in the manual's pages."""

import re

from tests.lab.doctor import ROOT


def examples(page, language="python"):
    return re.findall(
        rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )


def example(page, holding, language="python"):
    """The one example of a page that holds this text."""
    (found,) = [code for code in examples(page, language) if holding in code]
    return found
