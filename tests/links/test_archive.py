import subprocess
import sys

from tidemill.links.archive import EXIT_NO_PYTHON, agent_archive


def test_a_python_that_is_too_old_is_told_by_the_exit_code(tmp_path):
    (tmp_path / "agent.pyz").write_bytes(agent_archive().content)
    script = "import runpy, sys; sys.version_info = (3, 8); runpy.run_path('agent.pyz')"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == EXIT_NO_PYTHON and "3.9 or later" in done.stderr
