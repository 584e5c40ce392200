import subprocess
import sys

from tidemill.links.archive import EXIT_NO_PYTHON, PYTHON_OPTIONS, agent_archive


def test_a_python_that_is_too_old_is_told_by_the_exit_code(tmp_path):
    (tmp_path / "agent.pyz").write_bytes(agent_archive().content)
    script = "import runpy, sys; sys.version_info = (3, 8); runpy.run_path('agent.pyz')"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == EXIT_NO_PYTHON and "3.9 or later" in done.stderr


def test_each_module_is_compiled_once_and_knows_its_file(tmp_path):
    (archive := tmp_path / "agent.pyz").write_bytes(agent_archive().content)
    script = f"""
import atexit, runpy, sys
sys.addaudithook(lambda event, arguments: event == "compile" and print(arguments[1]))
atexit.register(lambda: print(*(sys.modules[x].__file__ for x in ("tidemill.agent", "tidemill.agent.main"))))
runpy.run_path({str(archive)!r})
"""
    done = subprocess.run([sys.executable, *PYTHON_OPTIONS, "-c", script], capture_output=True, text=True)
    *compiled, last = done.stdout.splitlines()
    files = [f"{archive}/tidemill/agent/{name}" for name in ("__init__.py", "main.py")]
    assert last == " ".join(files)
    assert [compiled.count(file) for file in files] == [1, 1]
