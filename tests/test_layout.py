"""The shape of the repository: no import circle, and no folder with too many files."""

import graphlib
import subprocess
from collections import Counter
from pathlib import Path

import grimp
import pytest

from tests.support import require

ROOT = Path(__file__).parent.parent
MAX_FILES_IN_A_FOLDER = 22


def packages_of(module):
    parts = module.split(".")
    return {".".join(parts[:count]) for count in range(1, len(parts) + 1)}


def find_import_circle(package):
    """Counts imports in functions and under TYPE_CHECKING, and the `__init__` of each package entered."""
    graph = grimp.build_graph(package, cache_dir=None)
    imports = {}
    for module in graph.modules:
        named = graph.find_modules_directly_imported_by(module)
        entered = {each for name in named for each in packages_of(name)} - packages_of(module)
        imports[module] = named | entered
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return []


def test_there_is_no_import_circle():
    circle = find_import_circle("tidemill")
    assert not circle, " imports ".join(circle)


@pytest.mark.parametrize(
    ("package", "sources", "circle"),
    [
        ("late", {"a": "import late.b", "b": "def f():\n    import late.a"}, {"late.a", "late.b"}),
        ("init", {"a": "import init.b.c", "b/__init__": "import init.a", "b/c": ""}, {"init.a", "init.b"}),
    ],
)
def test_a_hidden_circle_is_found(tmp_path, monkeypatch, package, sources, circle):
    for name, source in {"__init__": "", **sources}.items():
        path = tmp_path / package / f"{name}.py"
        path.parent.mkdir(exist_ok=True)
        path.write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    assert set(find_import_circle(package)) == circle


def test_no_folder_has_much_over_twenty_files():
    require((ROOT / ".git").exists(), "needs a git checkout")
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    paths = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    counts = Counter(Path(path).parent for path in paths.split("\0") if path)
    assert counts[Path("tests")]
    assert {folder: count for folder, count in counts.items() if count > MAX_FILES_IN_A_FOLDER} == {}
