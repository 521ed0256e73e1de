"""MkDocs hooks: they list the public names, and add the repository's files that pages link to."""

import importlib
import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent
OUTER_LINK = re.compile(r"\]\(\.\./([^)#]+)")
API_MARKER = re.compile(r"<!-- API of ([\w.]+) -->")


def on_files(files: Any, config: Any) -> None:
    pages = files.documentation_pages()
    for path in sorted(
        {path for page in pages for path in OUTER_LINK.findall(page.content_string)}
    ):
        files.append(File.generated(config, f"repository/{path}", abs_src_path=str(ROOT / path)))


def on_page_markdown(markdown: str, **context: Any) -> str:
    def list_directives(match: re.Match[str]) -> str:
        names = sorted(importlib.import_module(match[1]).__all__, key=str.swapcase)
        return "\n".join(f"::: {match[1]}.{name}" for name in names)

    return API_MARKER.sub(list_directives, OUTER_LINK.sub(r"](repository/\1", markdown))
