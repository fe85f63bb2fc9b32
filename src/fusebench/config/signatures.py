"""Checking a user's function against the config without running their file."""

import ast
from collections.abc import Mapping
from pathlib import Path

from fusebench.config.base import problem
from fusebench.errors import suggest
from fusebench.files import read_text

# Text in YAML 1.2, and so true in Python.
_SWITCH_WORDS = dict.fromkeys(("no", "off", "false"), "false") | dict.fromkeys(("yes", "on", "true"), "true")


def check_call(
    reference: str, positional: int, keywords: Mapping[str, object], *place: str | int, key: str = "factory"
) -> None:
    """Refuse a call that cannot work. What only running the file would tell is left to the worker."""
    where, _, name = reference.rpartition(":")
    if not where.endswith(".py"):
        return
    source = read_text(Path(where))
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return  # It may suit the worker's own Python.
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    if name not in functions:
        if not _may_bind(tree, name):
            raise problem(f"{where} has no function '{name}'. {suggest(name, functions)}", *place, key)
        return
    if functions[name].decorator_list:
        return
    arguments = functions[name].args
    ordered = [argument.arg for argument in [*arguments.posonlyargs, *arguments.args]]
    named = ordered[positional:] + [argument.arg for argument in arguments.kwonlyargs]
    if (len(ordered) < positional and not arguments.vararg) or keywords.keys() & ordered[:positional]:
        first = "the device" if key == "factory" else "the module"
        wanted = (
            f"{first} as its first argument"
            if positional == 1
            else "the reference's output and the variant's"
        )
        raise problem(f"{name}() must take {wanted}, before any of params.", *place, key)
    _check_words(arguments, keywords, *place)
    for keyword in keywords:
        if keyword not in named and not arguments.kwarg:
            raise problem(
                f"{name}() takes no such argument. {suggest(keyword, named)}", *place, "params", keyword
            )
    required = ordered[positional : len(ordered) - len(arguments.defaults)]
    required += [
        a.arg for a, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True) if not default
    ]
    for keyword in required:
        if keyword not in keywords:
            raise problem(f"{name}() needs '{keyword}'.", *place, "params")


def _check_words(arguments: ast.arguments, keywords: Mapping[str, object], *place: str | int) -> None:
    """Refuse `cache: no` for a switch, or `chunk: None`, which would quietly measure something else."""
    ordered = [*arguments.posonlyargs, *arguments.args]
    defaults = [*[None] * (len(ordered) - len(arguments.defaults)), *arguments.defaults]
    for argument, default in zip(
        [*ordered, *arguments.kwonlyargs], [*defaults, *arguments.kw_defaults], strict=True
    ):
        text = keywords.get(argument.arg)
        annotation = ast.unparse(argument.annotation) if argument.annotation else ""
        if not isinstance(text, str) or "str" in annotation or "Literal" in annotation:
            continue
        usual = ast.unparse(default) if default else ""
        meant = "null" if text == "None" and usual == "None" else None
        if usual in ("True", "False") or "bool" in annotation:
            meant = meant or _SWITCH_WORDS.get(text.lower())
        if meant:
            message = f"'{text}' would arrive as text, which Python takes as true. Write {meant}, unquoted."
            raise problem(message, *place, "params", argument.arg)


def _may_bind(tree: ast.Module, name: str) -> bool:
    return any(
        (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id == name)
        or (isinstance(node, ast.alias) and (node.asname or node.name) in (name, "*"))
        or (isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name)
        for node in ast.walk(tree)
    )
