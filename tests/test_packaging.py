import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent
# An engine is the host, never a dependency, and the CUDA build of torch brings its own Triton.
FROM_THE_HOST = {"sglang", "triton", "vllm"}


def imported_packages():
    for path in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module.partition(".")[0]


def test_the_dependencies_are_what_the_source_imports():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    lists = [project["dependencies"], *project["optional-dependencies"].values()]
    declared = {Requirement(line).name for lines in lists for line in lines} - {"kvkeep"}
    others = set(imported_packages()) - sys.stdlib_module_names - FROM_THE_HOST - {"kvkeep"}
    owners = packages_distributions()
    assert {canonicalize_name(owners[package][0]) for package in others} == declared
