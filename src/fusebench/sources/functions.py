"""Replacing a named function or method in a Python file, and leaving every other line as it is."""

import ast
import io
import symtable
import textwrap
import tokenize
from collections.abc import Iterator

from fusebench.errors import suggest

Function = ast.FunctionDef | ast.AsyncFunctionDef
_OWN = "the new code"


class ReplaceError(Exception):
    """Says why the function cannot be replaced."""


def replace_function(original: bytes, file: str, target: str, code: str, chosen: str = "") -> bytes:
    """Return `original` with the function `target` replaced by one from `code`.

    The imports, constants and functions of `code` that the new function uses come with it.
    """
    module = _parse(original, file)
    encoding, _ = tokenize.detect_encoding(io.BytesIO(original).readline)
    lines = io.StringIO(original.decode(encoding), newline="").readlines()
    newline = "\r\n" if lines and lines[0].endswith("\r\n") else "\n"
    old = _only(module, target, file)

    code = textwrap.dedent(code).rstrip() + "\n"
    donor = _parse(code, _OWN)
    code_lines = io.StringIO(code).readlines()
    new = _only(donor, chosen or _guess(donor, target), _OWN)
    if new.name != old.name:
        code_lines[new.lineno - 1] = code_lines[new.lineno - 1].replace(
            f"def {new.name}", f"def {old.name}", 1
        )
    body = _moved(code_lines, new, _indent(lines[old.lineno - 1]))
    # A bare function keeps the old one's decorators: dropping `no_grad` or `staticmethod` changes too much.
    start = _first_line(old) if new.decorator_list else old.lineno
    needs = "".join(_moved(code_lines, statement, "") for statement in _needed(donor, new, module, file))
    holder = next(statement for statement in module.body if (statement.end_lineno or 0) >= old.lineno)

    lines[start - 1 : old.end_lineno] = [body.replace("\n", newline)]
    if needs:
        lines.insert(_first_line(holder) - 1, (needs + "\n\n").replace("\n", newline))
    try:
        patched = "".join(lines).encode(encoding)
    except UnicodeEncodeError:
        raise ReplaceError(f"{file} is in {encoding}, which cannot hold {_OWN}.") from None
    if ast.dump(_parse(patched, f"{file} with {_OWN}")) == ast.dump(module):
        return original
    return patched


def _parse(code: str | bytes, name: str) -> ast.Module:
    try:
        return ast.parse(code)
    except SyntaxError as error:
        raise ReplaceError(f"{name}, line {error.lineno}: {error.msg}.") from None
    except (ValueError, RecursionError, MemoryError):
        raise ReplaceError(f"{name} is not Python code that can be read.") from None


def _functions(node: ast.AST, prefix: str = "") -> Iterator[tuple[str, Function]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, Function):
            yield prefix + child.name, child
        if isinstance(child, Function | ast.ClassDef):
            yield from _functions(child, f"{prefix}{child.name}.")
        elif not isinstance(child, ast.expr):
            yield from _functions(child, prefix)


def _only(module: ast.Module, name: str, file: str) -> Function:
    functions = list(_functions(module))
    found = [function for known, function in functions if known == name]
    if not found:
        raise ReplaceError(f"{file} has no function {name}. {suggest(name, dict(functions))}")
    if len(found) > 1:
        places = " and ".join(str(function.lineno) for function in found)
        raise ReplaceError(f"{file} defines {name} more than once, on lines {places}. Use a diff.")
    return found[0]


def _guess(donor: ast.Module, target: str) -> str:
    """Choose the function of the same name, or else the only one."""
    names = dict(_functions(donor))
    for name in (target, target.rpartition(".")[2]):
        if name in names:
            return name
    outer = [name for name in names if name.rpartition(".")[0] not in names]
    return outer[0] if len(outer) == 1 else target


def _first_line(statement: ast.stmt) -> int:
    return min(node.lineno for node in [statement, *getattr(statement, "decorator_list", [])])


def _indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip(" \t"))]


def _moved(lines: list[str], statement: ast.stmt, indent: str) -> str:
    """Return the statement's text at another indentation. Lines inside a string are data, and stay."""
    in_strings = {
        number
        for node in ast.walk(statement)
        if isinstance(node, ast.Constant | ast.JoinedStr)
        for number in range(node.lineno + 1, (node.end_lineno or 0) + 1)
    }
    own = _indent(lines[statement.lineno - 1])
    return "".join(
        line if number in in_strings or not line.strip() else indent + line.removeprefix(own)
        for number, line in enumerate(lines, 1)
        if _first_line(statement) <= number <= (statement.end_lineno or 0)
    )


def _globals_used(statement: ast.stmt) -> set[str]:
    def used(table: symtable.SymbolTable) -> set[str]:
        names = {sym.get_name() for sym in table.get_symbols() if sym.is_global() and sym.is_referenced()}
        return names.union(*map(used, table.get_children()))

    try:
        return used(symtable.symtable(ast.unparse(statement), _OWN, "exec"))
    except SyntaxError as error:
        raise ReplaceError(f"{_OWN}, near line {statement.lineno}: {error.msg}.") from None


def _bindings(node: ast.AST) -> Iterator[tuple[str, str]]:
    """Yield each name that a top-level statement binds, and a text that is equal when the meaning is."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        origin = "." * node.level + f"{node.module or ''}." if isinstance(node, ast.ImportFrom) else ""
        for alias in node.names:
            first = alias.name.partition(".")[0]
            yield alias.asname or first, origin + (alias.name if alias.asname else first)
    elif isinstance(node, Function | ast.ClassDef):
        yield node.name, ast.dump(node)
    elif isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
        for name in ast.walk(node):
            if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Store):
                yield name.id, ast.dump(node)
    elif not isinstance(node, ast.expr):
        for child in ast.iter_child_nodes(node):
            yield from _bindings(child)


def _needed(donor: ast.Module, new: Function, module: ast.Module, file: str) -> list[ast.stmt]:
    """Return the donor's top-level statements that `new` depends on and `module` lacks."""
    present = set(_bindings(module))
    taken = {name for name, _ in present}
    others = [statement for statement in donor.body if new not in ast.walk(statement)]
    wanted = _globals_used(new)
    if new in donor.body and new.name in wanted and new.name not in taken:
        raise ReplaceError(f"{_OWN} calls itself as '{new.name}', a name that it loses in {file}.")
    # `import torch_npu` and `import a.b` act without their name being used.
    needed: list[ast.stmt] = [s for s in others if isinstance(s, ast.Import) and not _has_import(module, s)]
    while more := [
        statement
        for statement in others
        if statement not in needed
        and any(bound[0] in wanted | {"*"} and bound not in present for bound in _bindings(statement))
    ]:
        needed += more
        wanted = wanted.union(*map(_globals_used, more))
    for statement in needed:
        for name, meaning in _bindings(statement):
            if name in taken and name != "*" and (name, meaning) not in present:
                raise ReplaceError(f"'{name}' means one thing in {_OWN} and another in {file}. Rename yours.")
    return sorted(needed, key=_first_line)


def _has_import(module: ast.Module, statement: ast.Import) -> bool:
    present = {ast.dump(alias) for s in module.body if isinstance(s, ast.Import) for alias in s.names}
    return all(ast.dump(alias) in present for alias in statement.names)
