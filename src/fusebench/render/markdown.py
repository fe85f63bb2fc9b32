"""A document as Markdown, for Prefect's artifacts and for a comment on a pull request."""

import re

from fusebench.render.document import CODE, Document, Table, Text, cell_text, printable

_SPECIAL = re.compile(r"([\\`*_\[\]|#~!$])")
# At a paragraph's start: a quote, a list, a rule, or one of GitLab's commands, such as /merge.
_LEADING = re.compile(r"^(?=[-+>=/])|(?<=^\d)(?=[.)] )|(?<=^\d\d)(?=[.)] )")


def to_markdown(document: Document) -> str:
    parts = [f"# {escape(document.title)}", escape(document.subtitle)]
    for section in document.sections:
        if section.title:
            parts.append(f"## {escape(section.title)}")
        for block in section.blocks:
            if isinstance(block, Table):
                parts += [block.title and f"**{escape(block.title)}**", _table(block), _prose(block.note)]
            elif isinstance(block, Text):
                text = escape(block.text) if block.preformatted else _prose(block.text)
                parts.append((f"**{escape(block.heading)}** " if block.heading else "") + text)
    return "\n\n".join(_LEADING.sub(r"\\", part.lstrip()) for part in parts if part) + "\n"


def to_comment(document: Document) -> str:
    """Draw a comment, with an invisible joiner after each @ so that no name notifies a person."""
    return "##" + re.sub(r"(?<![^\W_])@(?=\w)", "@&#8288;", to_markdown(document))


def escape(text: str) -> str:
    escaped = _SPECIAL.sub(r"\\\1", printable(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace("\n", " ")


def _prose(text: str) -> str:
    """Escape a text, but keep its code spans. With a stray backtick they could pair up otherwise."""
    parts = CODE.split(printable(text))
    if any("`" in part for part in parts) or "``" in text:
        return escape(text)
    return "".join(f"`{part}`" if at % 2 else escape(part) for at, part in enumerate(parts))


def _table(table: Table) -> str:
    lines = [
        [escape(column.title) for column in table.columns],
        ["---:" if column.format else "---" for column in table.columns],
    ]
    for row in table.rows:
        lines.append([escape(cell_text(*cell)) for cell in zip(row, table.columns, strict=True)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
