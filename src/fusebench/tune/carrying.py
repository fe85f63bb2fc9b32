"""Copying a user's function into a recipe, with the files of theirs that it imports.

The copies form a package, and their imports of each other become relative. So they cannot clash with the
modules of a program, or with those of another function.
"""

import ast
import shutil
from collections.abc import Mapping, Sequence
from importlib.util import decode_source, resolve_name
from pathlib import Path

from fusebench.files import write_text


def carry_function(reference: str, imports: Mapping[str, Sequence[str]], target: Path) -> dict[str, str]:
    """Fill the package `target`, and return how the recipe imports the function.

    An installed module is not copied, and neither is one that the workload imports: a program has those.
    """
    where, _, name = reference.rpartition(":")
    roots, shared = list(map(Path, imports.get("path", ()))), set(imports.get("shared", ()))
    module = where
    if where.endswith(".py"):
        file = Path(where)
        root = next(folder for folder in file.parents if not (folder / "__init__.py").is_file())
        module = ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
        roots = [root, file.parent, *roots]
    top = module.partition(".")[0]
    package = _Package(target, roots, shared - {top})
    if not package.carry(module):
        return {"name": name, "source": module}
    carried = {"name": name, "source": f".{target.name}.{module}"}
    return carried | ({"shared_as": module} if top in shared else {})


class _Package:
    def __init__(self, target: Path, roots: Sequence[Path], shared: set[str]) -> None:
        self._target, self._roots, self._shared = target, roots, shared
        self._carried: set[str] = set()

    def carry(self, module: str) -> bool:
        """Copy a module with its parents and its imports, and return whether it is the user's own."""
        parts = module.split(".")
        if module in self._carried:
            return True
        if parts[0] in self._shared or not (source := self._source(parts)):
            return False
        self._carried.add(module)
        write_text(self._target / "__init__.py", "")
        if parts[1:]:
            self.carry(module.rpartition(".")[0])
        copy = self._target.joinpath(*parts)
        if source.is_dir():
            write_text(copy / "__init__.py", self._rewritten(source / "__init__.py", parts))
        elif source.suffix == ".py":
            write_text(copy.with_name(source.name), self._rewritten(source, parts[:-1]))
        else:
            shutil.copy(source, copy.parent)
        return True

    def _source(self, parts: Sequence[str]) -> Path | None:
        """Find a module as Python does. A folder without __init__.py counts if it holds Python files."""
        for root in self._roots:
            place = root.joinpath(*parts)
            if (place / "__init__.py").is_file():
                return place
            for file in (*place.parent.glob(f"{place.name}.*so"), place.with_name(f"{place.name}.py")):
                if file.is_file():
                    return file
        folders = (root.joinpath(*parts) for root in self._roots)
        return next((folder for folder in folders if any(folder.glob("*.py"))), None)

    def _rewritten(self, file: Path, package: Sequence[str]) -> str:
        if not file.is_file():
            return ""
        text = decode_source(file.read_bytes())
        # The columns of a syntax tree count bytes of UTF-8.
        lines = [line.encode() for line in text.split("\n")]
        nodes = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Import | ast.ImportFrom)]
        for node in sorted(nodes, key=lambda node: (node.lineno, node.col_offset), reverse=True):
            if (statement := self._relative(node, package)) != ast.unparse(node):
                first, last = node.lineno - 1, (node.end_lineno or node.lineno) - 1
                before, after = lines[first][: node.col_offset], lines[last][node.end_col_offset :]
                lines[first : last + 1] = [before + statement.encode() + after]
        # The copy is UTF-8, whatever the file declared.
        declared = [b"#" if line.startswith(b"#") and b"coding" in line else line for line in lines[:2]]
        return b"\n".join([*declared, *lines[2:]]).decode()

    def _relative(self, node: ast.Import | ast.ImportFrom, package: Sequence[str]) -> str:
        dots = "." * (len(package) + 1)
        if isinstance(node, ast.Import):
            if not any([self.carry(alias.name) for alias in node.names]):  # noqa: C419 (carry them all)
                return ast.unparse(node)
            return "; ".join(self._relative_import(alias, dots) for alias in node.names)
        if node.level > len(package):
            return ast.unparse(node)
        module = resolve_name("." * node.level + (node.module or ""), ".".join(package))
        if not self.carry(module):
            return ast.unparse(node)
        for alias in node.names:
            if alias.name != "*":
                self.carry(f"{module}.{alias.name}")
        return f"from {dots}{module} import {', '.join(map(ast.unparse, node.names))}"

    def _relative_import(self, alias: ast.alias, dots: str) -> str:
        if alias.name not in self._carried:
            return f"import {ast.unparse(alias)}"
        (parent, _, last), top = alias.name.rpartition("."), alias.name.partition(".")[0]
        statement = f"from {dots}{parent} import {last} as {alias.asname or top}"
        return statement if alias.asname or not parent else f"{statement}; from {dots} import {top}"
