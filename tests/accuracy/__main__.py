"""Runs `explain` on each public log. Exits with 1 if a log can't be read, or gets another answer than is listed."""

from __future__ import annotations

import argparse
import io
import sys

from ddpdoctor import Report
from ddpdoctor.plugins.catalog import Catalog
from ddpdoctor.ranks.explain import explain_files
from tests.accuracy.public_logs import PublicLog, Unreadable, answer_in, load, save


def judge(log: PublicLog, report: Report, update: bool) -> str:
    """Say what is wrong with the report, or nothing. With `update`, an answer that fits the label is kept."""
    answer, is_right = answer_in(report), log.is_right(report)
    if is_right and update:
        log.answer, log.known_miss = answer, False
    if answer == log.answer and is_right != log.known_miss:
        return ""
    advice = "That fits the label too: if it is no worse, run with --update" if is_right else "That is wrong"
    return f"expected '{log.answer}', got '{answer}'. {advice}."


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--update", action="store_true", help="list each new answer that fits its label")
    update = parser.parse_args().update
    logs, catalog = load(), Catalog.installed()
    right = failures = 0
    for log in logs:
        try:
            report = explain_files([(log.path, io.BytesIO(log.read()))], catalog)
        except Unreadable as error:
            failure = f"can't be read: {error}"
        else:
            right += log.is_right(report)
            failure = judge(log, report, update)
        if failure:
            failures += 1
            print(f"FAILED {log.id}: {failure}")
        elif log.known_miss:
            print(f"known miss {log.id}: {log.answer}")
    if update:
        save(logs)
    print(f"{right} of {len(logs)} right, {failures} failed")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
