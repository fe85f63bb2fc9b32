import pytest

from fusebench.sources.functions import ReplaceError, replace_function

ORIGINAL = '''import math

LIMIT = 3


class Norm:
    @staticmethod
    def forward(x):
        """Slow."""
        return x

    def other(self):  # stays
        return LIMIT


def forward(x):
    return -1
'''


def replaced(code, target="Norm.forward", original=ORIGINAL, chosen=""):
    return replace_function(original.encode(), "norms.py", target, code, chosen).decode()


def executed(text):
    names = {}
    exec(text, names)
    return names


def test_only_the_named_method_changes_and_it_keeps_its_name_and_decorator():
    expected = ORIGINAL.replace('        """Slow."""\n        return x\n', "        return 2 * x\n")
    assert replaced("def fast(x):\n    return 2 * x") == expected
    assert replaced("    def forward(x):\n        return 2 * x\n") == expected
    assert replaced(
        "def f(x):\n    return 2 * x", original=ORIGINAL.replace("\n", "\r\n")
    ) == expected.replace("\n", "\r\n")


def test_decorators_of_the_new_function_replace_the_old():
    norm = executed(replaced("@classmethod\ndef forward(cls):\n    return cls.__name__"))["Norm"]
    assert norm.forward() == "Norm"


def test_what_the_function_uses_comes_with_it_and_nothing_else():
    code = """from __future__ import annotations
import math
from operator import mul
FACTOR = 5
UNUSED = 1 / 0
def _times(x):
    return mul(x, FACTOR)
def forward(x):
    UNUSED = LIMIT
    return _times(math.floor(x)) + UNUSED
print(forward(1))
"""
    text = replaced(code)
    assert executed(text)["Norm"].forward(2.5) == 13
    assert text.count("import math") == 1
    assert "print" not in text


def test_an_edited_copy_of_the_whole_file_gives_just_that_method():
    edited = ORIGINAL.replace("return x", "return x * LIMIT")
    assert replaced(edited.replace("return -1", "return 0")) == edited


def test_text_inside_a_string_is_not_indented():
    assert executed(replaced('def forward(x):\n    return """a\n b"""'))["Norm"].forward(0) == "a\n b"


@pytest.mark.parametrize(
    ("code", "target", "message"),
    [
        (
            "def f(x): pass",
            "Norm.froward",
            "norms.py has no function Norm.froward. Did you mean 'Norm.forward'",
        ),
        ("def f(x:\n", "forward", "the new code, line 1"),
        ("def a(): pass\ndef b(): pass", "forward", "the new code has no function forward. Valid here: a, b"),
        (
            "LIMIT = 4\ndef f(x): return LIMIT",
            "forward",
            "'LIMIT' means one thing in the new code and another",
        ),
        ("def f(x): return f(x)", "forward", "calls itself as 'f'"),
    ],
)
def test_a_replacement_that_cannot_be_right_is_refused(code, target, message):
    with pytest.raises(ReplaceError, match=message):
        replaced(code, target)


def test_a_name_that_is_defined_twice_is_not_guessed():
    with pytest.raises(ReplaceError, match="more than once, on lines 16 and 19"):
        replaced("def f(x): pass", "forward", ORIGINAL + "if LIMIT:\n    def forward(x): pass\n")
