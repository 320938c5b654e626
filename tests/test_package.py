"""The package as it is installed: its layers, its extras and its wheel."""

import ast
import os
import subprocess
import sys
import tomllib
import zipfile
from collections import defaultdict
from graphlib import TopologicalSorter
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path

import pytest

import mmseq2set
from mmseq2set.cli import COMMANDS, main

ROOT = Path(__file__).parent.parent
SOURCE = ROOT / "src" / "mmseq2set"
FIXTURE = ROOT / "tests" / "fixtures" / "format-1"


def find_imported_names(path):
    """Yield the absolute dotted name of everything that a file imports at run time, inside functions too."""
    package = ".".join(path.relative_to(SOURCE.parent).parts[:-1])
    tree = ast.parse(path.read_text("utf-8"))
    tree.body = [node for node in tree.body if not ast.unparse(node).startswith("if TYPE_CHECKING:")]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_model_imports_only_what_remote_code_can_rely_on():
    names = [name for path in (SOURCE / "model").glob("*.py") for name in find_imported_names(path)]
    packages = {name.partition(".")[0] for name in names if not name.startswith("mmseq2set.model.")}
    assert packages - sys.stdlib_module_names == {"huggingface_hub", "numpy", "peft", "torch", "transformers"}


def test_modules_have_no_import_cycle():
    paths = {".".join(path.relative_to(SOURCE.parent).with_suffix("").parts): path for path in SOURCE.rglob("*.py")}
    dependencies = defaultdict(set)
    for module, path in paths.items():
        for name in find_imported_names(path):
            dependencies[module] |= {name, name.rpartition(".")[0]} & paths.keys()
    assert "mmseq2set.features.runner" in dependencies["mmseq2set.inference.pipeline"]
    TopologicalSorter(dependencies).prepare()


def test_help_imports_no_large_library():
    script = f"""
import contextlib, sys
from mmseq2set.cli import main
for command in ["", *{COMMANDS}, "prepare table", "prepare mosei", "prepare mine"]:
    with contextlib.suppress(SystemExit):
        main([*command.split(), "--help"])
assert not {{"torch", "transformers", "datasets", "pandas"}} & sys.modules.keys()
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert process.stdout.count("usage:") == len(COMMANDS) + 4


@pytest.mark.parametrize(
    "use_feature",
    [
        lambda: main(["predict", "starter", "--text", "hi", "--figure", "figure.png"]),
        lambda: main(["evaluate", str(FIXTURE / "set"), "data", "--html", "report.html"]),
        lambda: mmseq2set.plot_answer,
    ],
    ids=["figure", "html", "plot_answer"],
)
def test_missing_matplotlib_error_names_the_extra(use_feature, monkeypatch):
    import_module("mmseq2set.inference.pipeline")  # transformers checks for optional packages as it loads
    for name in ["matplotlib", *(name for name in sys.modules if name.startswith("matplotlib."))]:
        monkeypatch.setitem(sys.modules, name, None)
    for name in ("inference.plotting", "evaluation.html_report", "evaluation.figures"):
        monkeypatch.delitem(sys.modules, f"mmseq2set.{name}", raising=False)
    with pytest.raises((SystemExit, ImportError), match=r"pip install 'mmseq2set\[plots\]'"):
        use_feature()
    assert "plots" in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


def test_wheel_holds_the_starter_the_recipes_and_the_licenses(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    wheel_name = import_module("hatchling.build").build_wheel(os.fspath(tmp_path))
    assert wheel_name.startswith(f"mmseq2set-{mmseq2set.__version__}-")
    with zipfile.ZipFile(tmp_path / wheel_name) as wheel:
        names = {name.removeprefix("mmseq2set/") for name in wheel.namelist()}
    starter_files = {f"starter/{name}" for name in ("config.json", "preprocessor_config.json", "model.safetensors")}
    recipes = {path.relative_to(SOURCE).as_posix() for path in SOURCE.rglob("*.yaml")}
    assert {"py.typed", "serving/static/index.html", "training/recipes/paper.yaml", *starter_files, *recipes} <= names
    assert {"summaries/report.css", "summaries/report.html.jinja"} <= names
    assert {"LICENSE", "starter.md"} <= {Path(name).name for name in names if "/licenses/" in name}
