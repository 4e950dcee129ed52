"""What importing does, and which way imports run."""

import ast
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
BASE, OPS = {"_core", "_native"}, {"rnn", "tabulate", "optim", "sparse"}
MAY_IMPORT = dict.fromkeys(BASE | OPS, BASE) | {
    "potential": BASE | OPS,
    "interop": BASE | OPS | {"potential"},
    "cost": {"_core"},
    "profiling": {"_core", "cost"},
}


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_run_one_way_and_use_public_jax():
    paths = list(ROOT.glob("jaxops/*/**/*.py"))
    assert len(paths) > 50
    for path in paths:
        part = path.relative_to(ROOT / "jaxops").parts[0]
        for module in imported_modules(path):
            assert "._src" not in module, path
            if module.startswith("jaxops."):
                assert module.split(".")[1] in MAY_IMPORT[part] | {part}, (path, module)


def test_importing_loads_no_framework_and_starts_nothing():
    code = """
import sys, jax, optax
before = set(sys.modules)
import jaxops
jaxops.interop.torch.import_lstm
from jaxops import *
print(*{name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
jax.config.update("jax_num_cpu_devices", 3)  # Raises once a back end has started.
"""
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert set(loaded) <= {"jax", "jaxops", "numpy"}
