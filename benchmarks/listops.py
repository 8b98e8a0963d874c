"""ListOps: nested operators on digits, such as `[MAX 2 [MIN 4 7 ] 0 ]`, which is 4."""

import random
import statistics
from collections.abc import Iterable

_OPERATORS = {
    "[MIN": min,
    "[MAX": max,
    "[MED": lambda values: int(statistics.median(values)),
    "[SM": lambda values: sum(values) % 10,
}
TOKENS = (*"0123456789", *_OPERATORS, "]")


def tokenise(text: str) -> list[str]:
    """The round brackets of the published files say nothing, and are dropped."""
    return text.replace("(", " ").replace(")", " ").split()


def evaluate(tokens: Iterable[str]) -> int:
    calls: list[tuple[str, list[int]]] = [("", [])]
    for token in tokens:
        if token in _OPERATORS:
            calls.append((token, []))
        elif token == "]":
            name, arguments = calls.pop()
            calls[-1][1].append(_OPERATORS[name](arguments))
        else:
            calls[-1][1].append(int(token))
    return calls[0][1][0]


def generate(count: int, shortest: int, longest: int) -> list[tuple[str, ...]]:
    """Distinct expressions by the Long Range Arena's rules, strictly between the lengths.

    A node above depth 10 is an operator with probability 1/4, and has 2 to 10 arguments.
    """
    draw, found = random.Random(0).random, {}

    def grow(tokens: list[str], depth: int) -> list[str]:
        if depth == 10 or draw() > 0.25:
            tokens.append(TOKENS[int(10 * draw())])
        elif len(tokens) < longest:  # or else it is rejected anyway
            tokens.append(TOKENS[10 + int(4 * draw())])
            for _ in range(2 + int(9 * draw())):
                grow(tokens, depth + 1)
            tokens.append("]")
        return tokens

    while len(found) < count:
        if shortest < len(tokens := grow([], 1)) < longest:
            found[tuple(tokens)] = None
    return list(found)
