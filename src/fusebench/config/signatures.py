"""Checking a user's function against the config without running their file."""

import ast
from collections.abc import Collection
from pathlib import Path

from fusebench.config.base import problem
from fusebench.errors import suggest
from fusebench.files import read_text


def check_call(
    reference: str, positional: int, keywords: Collection[str], *place: str | int, key: str = "factory"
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


def _may_bind(tree: ast.Module, name: str) -> bool:
    return any(
        (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id == name)
        or (isinstance(node, ast.alias) and (node.asname or node.name) in (name, "*"))
        or (isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name)
        for node in ast.walk(tree)
    )
