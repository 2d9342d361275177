"""python -m tests.complexity: fails if the source has too many functions with many branches, as radon counts them."""

import sys

from radon.visitors import ComplexityVisitor

from tests.lab.doctor import ROOT

HIGHEST = 30
HIGH, MOST_THAT_ARE_HIGH = 20, 5


def functions_in(scope):
    """Every function of a module or a function, with the methods and the inner functions."""
    classes = getattr(scope, "classes", [])
    direct = [*getattr(scope, "functions", []), *getattr(scope, "closures", [])]
    for function in (*direct, *(method for cls in classes for method in cls.methods)):
        yield function
        yield from functions_in(function)


def main():
    high = sorted(
        (function.complexity, f"{path.relative_to(ROOT)}:{function.lineno} {function.name}")
        for folder in ("ddpdoctor", "checks")
        for path in (ROOT / folder).rglob("*.py")
        for function in functions_in(ComplexityVisitor.from_code(path.read_text(encoding="utf-8")))
        if function.complexity > HIGH
    )
    for complexity, place in high:
        print(f"{place} has a complexity of {complexity}")
    if len(high) > MOST_THAT_ARE_HIGH or any(complexity > HIGHEST for complexity, _ in high):
        sys.exit(f"No function may be over {HIGHEST}, and at most {MOST_THAT_ARE_HIGH} over {HIGH}.")


if __name__ == "__main__":
    main()
