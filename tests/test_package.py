import ast
import graphlib
import subprocess
import sys

import pytest

import jaxloader as jl
from jaxloader.extras import require
from tests.pages import ROOT

# A part may import itself, and parts on earlier lines.
LAYERS = [
    {"aliases"},
    {"arguments", "errors", "extras", "gil", "pickling", "resharding", "spans", "terminal"},
    {"processes"},
    {"batch", "sampling", "storage"},
    {"corpus", "records"},
    {"text"},
    {"datasets", "training", "rearranging", "display", "prepare"},
    {"devices", "streams"},
    {"loading", "causal_lm"},
    {"cli"},
    {"__main__"},
]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "jaxloader").rglob("*.py")
    if path != ROOT / "jaxloader/__init__.py"
}


def imported(module):
    """Our modules that `module` imports, inside functions too."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in MODULES)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import, which this test cannot follow"
            for alias in node.names:
                name = f"{node.module}.{alias.name}"
                yield from {name if name in MODULES else node.module} & MODULES.keys()


def test_imports_run_one_way():
    layer = {part: number for number, parts in enumerate(LAYERS) for part in parts}
    graph = {module: set(imported(module)) for module in MODULES}
    assert sum(map(len, graph.values())) > len(graph)
    for module, others in graph.items():
        for other in others:
            part, other_part = module.split(".")[1], other.split(".")[1]
            assert part == other_part or layer[other_part] < layer[part], f"{module} imports {other}"
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.slow
def test_importing_starts_no_backend_and_changes_no_setting():
    program = """
import sys
import jaxloader as jl
assert not {"jax", "grain", "numpy"} & sys.modules.keys()
import grain, jax
from jax._src import xla_bridge
before = dict(jax.config.values)
for name in jl.__all__:
    getattr(jl, name)
assert not xla_bridge.backends_are_initialized() and jax.config.values == before
assert not {"flax", "ray", "tokenizers", "torch", "pyarrow"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.slow
def test_an_editor_completes_every_public_name(needs):
    jedi = needs("jedi")
    completed = {
        completion.name
        for completion in jedi.Script("import jaxloader as jl\njl.", path=ROOT / "x.py").complete()
    }
    assert set(jl.__all__) <= completed & set(dir(jl)) and "DataLoader" in jl.__all__


def test_a_missing_extra_is_named():
    with pytest.raises(ImportError, match=r"Flying needs the package 'wings'.*jaxloader\[air\]"):
        require("wings", "air", "Flying")


def private_uses(module):
    """The underscored names that `module` imports, or reads from an object without defining them itself."""
    nodes = list(ast.walk(ast.parse(MODULES[module].read_text())))
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
    defined |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    defined |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    used = {node.attr for node in attributes} - defined
    used |= {alias.name for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names}
    return {name for name in used if name.startswith("_") and not name.startswith("__")}


def test_a_name_that_another_module_uses_has_no_underscore():
    of_other_libraries = {"_asdict", "_assert_not_closed", "_closed", "_fields", "_getframe", "_replace"}
    of_other_libraries |= {"_exit"}
    of_other_libraries |= {"_get_params", "_location", "_set_session", "_strip_protocol"}  # fsspec and gcsfs.
    found = {module: private_uses(module) - of_other_libraries for module in MODULES}
    assert {module: names for module, names in found.items() if names} == {}
