"""Writes the pages of docs/reference/generated from the operators, modules and headers."""

import importlib
import inspect
import pkgutil
import re
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from sphinx.application import Sphinx
from sphinx.errors import ExtensionError

import fbgemm_cpu
import fbgemm_gpu
from fbgemm_gpu.ops._registry import OPERATORS

HEADERS = Path(__file__).resolve().parents[2] / "fbgemm_cpu" / "include"
PRIVATE_PACKAGES = ("fbgemm_gpu.ops", "fbgemm_gpu.kernels", "fbgemm_gpu.bench")

Pages = Iterator[tuple[str, str]]  # file names and their text


def _markdown(docstring: str | None) -> str:
    """Examples become code blocks, and outside backticks nothing counts as markup."""
    blocks = []
    for block in inspect.cleandoc(docstring or "").split("\n\n"):
        if block.startswith(">>>"):
            blocks.append(f"```pycon\n{block}\n```")
        elif block.startswith("    "):
            blocks.append(block)
        else:
            parts = re.split(r"(``.+?``|`.+?`)", block, flags=re.DOTALL)
            parts[::2] = (re.sub(r"([\\*_<\[{%])", r"\\\1", text) for text in parts[::2])
            blocks.append("".join(parts))
    return "\n\n".join(blocks)


def _schema(name: str) -> str:
    text = str(getattr(torch.ops.fbgemm, name).default._schema).removeprefix("fbgemm::")
    if len(text) <= 80:
        return text
    arguments, results = text.removeprefix(f"{name}(").rsplit(") -> ", 1)
    lines = re.sub(r", (?![^\[]*\])", ",\n    ", arguments)
    return f"{name}(\n    {lines}\n) -> {results}"


def operator_pages() -> Pages:
    """One page per family, with one entry for the operators that share an implementation."""
    families: dict[str, dict[object, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, operator in OPERATORS.items():
        if not name.startswith("_"):
            families[operator.plain.__module__][inspect.unwrap(operator.plain)].append(name)
    for module, entries in families.items():
        family = module.removeprefix("fbgemm_gpu.ops.")
        title = family.replace("_", " ").replace(".", ": ").capitalize()
        blocks = [f"# {title}", _markdown(importlib.import_module(module).__doc__)]
        for function, names in entries.items():
            blocks.append("## " + ", ".join(f"`{name}`" for name in names))
            blocks.append("\n".join(["```text", *map(_schema, names), "```"]))
            blocks.append(_markdown(function.__doc__))
        yield f"operators/{family}.md", "\n\n".join(blocks)


def _public_modules(package: ModuleType) -> Iterator[ModuleType]:
    yield package
    for info in pkgutil.iter_modules(getattr(package, "__path__", []), f"{package.__name__}."):
        is_library = ".libfbgemm_" in info.name
        if not ("._" in info.name or info.name in PRIVATE_PACKAGES or is_library):
            yield from _public_modules(importlib.import_module(info.name))


def _public_members(module: ModuleType) -> dict[str, Any]:
    """Our classes and functions that `module` offers."""
    listed = getattr(module, "__all__", vars(module))
    return {
        name: member
        for name, member in vars(module).items()
        if inspect.isclass(member) or inspect.isfunction(member)
        if name in listed and member.__module__.startswith("fbgemm_") and not name.startswith("_")
    }


def _class_entry(name: str, member: type) -> str:
    options = [":members:", ":undoc-members:"]
    if issubclass(member, torch.nn.Module):
        # Most methods of the table modules come from private bases.
        options.append(":inherited-members: Module")
    return "\n   ".join([f".. autoclass:: {name}", *options])


def python_pages() -> Pages:
    """One page per module. A name is described where it is defined, or by its smallest importer."""
    modules = [*_public_modules(fbgemm_gpu), *_public_modules(fbgemm_cpu)]
    homes = {
        member: f"{module.__name__}.{name}"
        for module in modules
        for name, member in _public_members(module).items()
        if member.__module__ == module.__name__
    }
    for module in sorted(modules, key=lambda module: len(_public_members(module))):
        blocks, elsewhere = [], []
        for name, member in _public_members(module).items():
            path = f"{module.__name__}.{name}"
            if homes.setdefault(member, path) != path:
                elsewhere.append(f":py:obj:`{name} <{homes[member]}>`")
            elif inspect.isclass(member):
                blocks.append(_class_entry(name, member))
            else:
                blocks.append(f".. autofunction:: {name}")
        if elsewhere:
            blocks.append(f"This module also offers {', '.join(sorted(elsewhere))}.")
        if blocks:
            title = f"{module.__name__}\n{'=' * len(module.__name__)}"
            text = "\n\n".join([title, f".. automodule:: {module.__name__}", *blocks])
            yield f"python/{module.__name__}.rst", text


def cpp_pages() -> Pages:
    for header in sorted(HEADERS.rglob("*.h")):
        name = header.relative_to(HEADERS).as_posix()
        text = f"# {name}\n\n```{{doxygenfile}} {header.name}\n```"
        yield f"cpp/{name.replace('/', '.')}.md", text


def run_doxygen(output: Path) -> None:
    if not shutil.which("doxygen"):
        raise ExtensionError("The C++ reference needs Doxygen: apt-get install doxygen")
    output.mkdir(parents=True, exist_ok=True)
    settings = f"""
        INPUT = "{HEADERS}"
        STRIP_FROM_PATH = "{HEADERS}"
        OUTPUT_DIRECTORY = "{output}"
        RECURSIVE = YES
        EXTRACT_ALL = YES
        GENERATE_XML = YES
        GENERATE_HTML = NO
        GENERATE_LATEX = NO
        QUIET = YES
        WARN_AS_ERROR = FAIL_ON_WARNINGS
    """
    subprocess.run(["doxygen", "-"], input=settings, text=True, check=True)


def generate(app: Sphinx) -> None:
    doxygen = Path(app.doctreedir) / "doxygen"
    run_doxygen(doxygen)
    app.config.breathe_projects = {"fbgemm_cpu": str(doxygen / "xml")}
    folder = Path(app.srcdir) / "reference" / "generated"
    shutil.rmtree(folder, ignore_errors=True)
    for name, text in [*operator_pages(), *python_pages(), *cpp_pages()]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text + "\n", encoding="utf-8")


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("builder-inited", generate)
    return {"parallel_read_safe": True}
