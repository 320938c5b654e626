"""Joins the code files of a checkpoint into one for the Hub.

transformers downloads each file of remote code separately, and logs a warning for each.
"""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

from ..model.saving import CUSTOM_CODE_FILE, find_code_files

BUNDLE_MODULE = "modeling_mms2s"

# The start of a string such as "processing_mms2s.MMS2SProcessor", by which a config or the code names a class.
_CLASS_REFERENCE = re.compile(r'"(?:configuration|processing|pipeline)_mms2s\.')


def bundle_code(directory: Path) -> None:
    """Replace the code files of the checkpoint in `directory` by one, unless custom modules import them by name."""
    paths = [directory / name for name in sorted(find_code_files(directory))]
    if directory / CUSTOM_CODE_FILE in paths:
        return
    source = join_modules({path.stem: path.read_text("utf-8") for path in paths})
    for path in paths:
        path.unlink()
    (directory / f"{BUNDLE_MODULE}.py").write_text(source, "utf-8")
    for path in [*directory.glob("*config.json"), directory / f"{BUNDLE_MODULE}.py"]:
        path.write_text(_CLASS_REFERENCE.sub(f'"{BUNDLE_MODULE}.', path.read_text("utf-8")), "utf-8")


def join_modules(sources: dict[str, str]) -> str:
    """Concatenate sibling modules in import order, without their imports of each other.

    No top-level name may have different values in two of them, and no such import may rename.
    """
    dependencies = {}
    sections = {}
    for name, source in sources.items():
        tree = ast.parse(source)
        imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and node.level]
        dependencies[name] = [str(node.module) for node in imports if node in tree.body]
        lines = source.splitlines(keepends=True)
        for node in sorted(imports, key=lambda node: -node.lineno):
            lines[node.lineno - 1 : node.end_lineno] = [" " * node.col_offset + "pass\n"] if node.col_offset else []
        sections[name] = f"# {f' {name}.py ':=^118}\n{''.join(lines)}"
    return "\n\n".join(sections[name] for name in TopologicalSorter(dependencies).static_order())
