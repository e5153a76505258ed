import ast
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "pgmwn_fast"
FOUNDATION = {"errors", "disk", "recipes", "settings"}
LAYERS = ["ops", "data", "meta", "models", "training", "report", "tasks"]


def height(name):
    """Any other module at the top belongs to the commands or to Categorizer."""
    return -1 if name in FOUNDATION else LAYERS.index(name) if name in LAYERS else len(LAYERS)


def test_imports_point_downwards_and_the_meta_step_knows_no_text():
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("pgmwn_fast"):
                imported = [*node.module.split(".")[1:], node.names[0].name][0]
                assert height(imported) <= height(own) and (own, imported) != ("meta", "data"), (
                    path,
                    node.module,
                )
