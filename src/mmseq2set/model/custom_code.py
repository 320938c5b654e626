"""Collects the source code of a model's custom fusion and head into one module, which its checkpoint carries.

The module holds those classes, and the classes, functions, constants and imports that they refer to. It holds nothing
else of the author's script or notebook, whose other statements may be private, and must not run when a model loads.
"""

import ast
import builtins
import inspect
import linecache
import symtable
import sys
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from logging import Logger
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

CUSTOM_MODULE_NAME = "custom_modules"

# With postponed annotations, a name that only an annotation uses needs no definition.
_FUTURE_IMPORT = "from __future__ import annotations\n"
_HEADER = f'"""The custom modules of this checkpoint."""\n\n{_FUTURE_IMPORT}'
_OWN_IMPORTS = (
    "from .configuration_mms2s import MMS2SConfig",
    "from .modeling_mms2s import MMS2SModel",
    "from .registry import register_fusion, register_head",
)
_PACKAGE = __name__.rpartition(".")[0]
_LIBRARY_DIRECTORY_NAMES = {"site-packages", "dist-packages"}

_registered_sources: dict[str, list[str]] = {}  # the lines of each file, as they were when it registered a module


class _Location(NamedTuple):
    """A line inside a definition, or None if it is unknown, and the globals of its module."""

    file_name: str
    line_number: int | None
    namespace: dict[str, Any]


def record_source(definition: Any) -> None:
    """Keep the file of a class or function, since its author may edit that file while the model trains."""
    with suppress(ValueError):
        file_name = _locate_definition(definition, "", None).file_name
        linecache.checkcache(file_name)
        _registered_sources[file_name] = linecache.getlines(file_name)


def render_custom_module(fusions: Mapping[str, Any], heads: Mapping[str, Any]) -> str:
    """Return the source code of a module that defines and registers `fusions` and `heads`, which are given by name.

    Raises:
        ValueError: If some source code is unavailable, or uses a global value that cannot be written as code.
    """
    collector = _DefinitionCollector()
    registrations = []
    for function_name, factories in (("register_fusion", fusions), ("register_head", heads)):
        for name, factory in factories.items():
            class_name = getattr(factory, "__name__", repr(factory))
            collector.add_name(class_name, factory, copy_source=True)
            registrations.append(f"{function_name}({name!r})({class_name})")
    imports = "\n".join([_HEADER, *sorted({*collector.imports, *_OWN_IMPORTS})])
    return "\n\n\n".join([imports, *collector.definitions, "\n".join(registrations)]) + "\n"


class _DefinitionCollector:
    """Collects the statements that define some global names. A definition follows those that it refers to."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.imports: list[str] = []
        self.definitions: list[str] = []

    def add_name(self, name: str, value: Any, user: _Location | None = None, *, copy_source: bool = False) -> None:
        """Define `name` as `value`, which the code at `user` refers to. `copy_source` rules out an import."""
        if name in self.values:
            is_equal = isinstance(value, Logger) or (_is_literal(value) and self.values[name] == value)
            if self.values[name] is not value and not is_equal:
                raise ValueError(f"the name {name!r} has different values in two of its modules")
            return
        self.values[name] = value
        statement = None if copy_source else _format_import(name, value)
        if statement:
            self.imports.append(statement)
        elif _is_literal(value):
            self.definitions.append(f"{name} = {value!r}")
        elif isinstance(value, torch.device | torch.dtype):
            self.imports.append("import torch")
            self.definitions.append(f"{name} = torch.{repr(value).removeprefix('torch.')}")
        elif isinstance(value, Logger):
            self.imports.append("from logging import getLogger")
            self.definitions.append(f"{name} = getLogger(__name__)")
        elif name != getattr(value, "__name__", name) and not isinstance(value, ModuleType):
            self.add_name(value.__name__, value, user)
            self.definitions.append(f"{name} = {value.__name__}")
        else:
            self._add_definition(name, value, _locate_definition(value, name, user))

    def _add_definition(self, name: str, definition: Any, location: _Location) -> None:
        source = _read_definition(name, location)
        namespace = location.namespace
        for global_name in dict.fromkeys(_find_global_names(symtable.symtable(_FUTURE_IMPORT + source, name, "exec"))):
            if global_name in namespace and not global_name.startswith("__"):
                self.add_name(global_name, definition if global_name == name else namespace[global_name], location)
            elif global_name != name and not hasattr(builtins, global_name):
                raise ValueError(f"{name} uses {global_name!r}, which is not a global name")
        self.definitions.append(source)


def _locate_definition(definition: Any, name: str, user: _Location | None) -> _Location:
    """Locate a class or function by its code objects, since `inspect` cannot find a class of a notebook."""
    is_class = isinstance(definition, type)
    for member in vars(definition).values() if is_class else [definition]:
        function = inspect.unwrap(member) if callable(member) else None
        if isinstance(function, FunctionType) and function.__code__.co_qualname.startswith(definition.__qualname__):
            return _Location(function.__code__.co_filename, function.__code__.co_firstlineno, function.__globals__)
    if is_class:  # it defines no method
        line_number = getattr(definition, "__firstlineno__", None)
        if user and user.namespace.get("__name__") == definition.__module__:
            return user._replace(line_number=line_number)
        with suppress(OSError, TypeError, KeyError):
            return _Location(inspect.getfile(definition), line_number, vars(sys.modules[definition.__module__]))
    raise ValueError(f"{name} is no literal, no name in a library, and no class or function with source code")


def _read_definition(name: str, location: _Location) -> str:
    """Return the statement that defines `name` at `location`, without the decorators that register it."""
    lines = _registered_sources.get(location.file_name) or linecache.getlines(location.file_name, location.namespace)
    with suppress(SyntaxError):
        for node in ast.walk(ast.parse("".join(lines))):
            if not isinstance(node, ast.ClassDef | ast.FunctionDef) or node.name != name:
                continue
            first_line_number = min(item.lineno for item in (node, *node.decorator_list))
            if not first_line_number <= (location.line_number or first_line_number) <= (node.end_lineno or 0):
                continue
            decorators = [f"@{ast.unparse(decorator)}\n" for decorator in node.decorator_list]
            decorators = [
                text for text in decorators if "register_fusion(" not in text and "register_head(" not in text
            ]
            return "".join(decorators) + textwrap.dedent("".join(lines[node.lineno - 1 : node.end_lineno])).rstrip()
    raise ValueError(f"the source code of {name} is not available")


def _find_global_names(table: symtable.SymbolTable) -> Iterator[str]:
    yield from (symbol.get_name() for symbol in table.get_symbols() if symbol.is_global() and symbol.is_referenced())
    for child in table.get_children():
        yield from _find_global_names(child)


def _is_literal(value: Any) -> bool:
    if not isinstance(value, int | float | str | bytes | tuple | list | dict | set | None):
        return False
    with suppress(ValueError, SyntaxError):
        return type(ast.literal_eval(repr(value))) is type(value)
    return False


def _format_import(name: str, value: Any) -> str | None:
    """Return the statement that imports `value` as `name`, if it belongs to a library or to the checkpoint's code."""
    if isinstance(value, ModuleType):
        alias = "" if name == value.__name__ else f" as {name}"
        return f"import {value.__name__}{alias}" if _is_library(value) else None
    module = sys.modules.get(getattr(value, "__module__", ""))
    original_name = getattr(value, "__name__", name)
    if module is None or getattr(module, original_name, None) is not value:
        # A compiled function is often published under another module or name than its own.
        for library_name in ("torch.nn.functional", "torch", "numpy"):
            if getattr(sys.modules.get(library_name), name, None) is value and not _is_literal(value):
                return f"from {library_name} import {name}"
        return None
    alias = "" if name == original_name else f" as {name}"
    package, _, module_name = module.__name__.rpartition(".")
    if package == _PACKAGE and not module_name.startswith(CUSTOM_MODULE_NAME):
        return f"from .{module_name} import {original_name}{alias}"
    return f"from {module.__name__} import {original_name}{alias}" if _is_library(module) else None


def _is_library(module: ModuleType) -> bool:
    """Return whether `module` is installed, and is not a part of mmseq2set, which the checkpoint's user may lack."""
    top_level_name = module.__name__.partition(".")[0]
    if top_level_name in sys.stdlib_module_names:
        return True
    path = Path(getattr(sys.modules[top_level_name], "__file__", None) or "")
    return top_level_name not in ("mmseq2set", "__main__") and not _LIBRARY_DIRECTORY_NAMES.isdisjoint(path.parts)
