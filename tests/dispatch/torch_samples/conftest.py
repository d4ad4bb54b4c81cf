from collections import Counter, defaultdict

import pytest

from .checker import Checker

_totals = defaultdict(Counter)
_subjects = defaultdict(set)


@pytest.fixture
def checker(request):
    checker = Checker()
    yield checker
    test = request.node.originalname
    _totals[test].update(checker.counts)
    _subjects[test].add(request.node.name.split("-")[0])


def pytest_terminal_summary(terminalreporter):
    if _totals:
        terminalreporter.section("calls compared with torch")
    for test, counts in _totals.items():
        tally = ", ".join(f"{count} {what}" for what, count in counts.most_common() if count)
        terminalreporter.line(f"{test}: {len(_subjects[test])} subjects, {tally}")
