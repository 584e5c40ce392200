"""No process of a home outlives its test unnoticed."""

import subprocess

from tests.support.leftovers import end_leftovers, is_alive


def start_detached(**settings):
    command = "sleep 60 >/dev/null & echo $!"
    return int(subprocess.run(command, shell=True, stdout=subprocess.PIPE, **settings).stdout)


def test_closing_a_home_ends_a_detached_client_that_could_start_its_controller_again(make_home):
    home, other = make_home(), make_home()
    client, others_client = (start_detached(env=each.environ(), cwd=each.work) for each in (home, other))
    home.close()
    assert (is_alive(client), is_alive(others_client)) == (False, True)


def test_a_leftover_is_ended_and_its_test_is_named(make_home):
    clean, leaky = make_home("{}"), make_home("{}")
    pid = start_detached(cwd=leaky.path)
    (line,) = end_leftovers({str(clean.path): "test_clean", str(leaky.path): "test_leaky"})
    assert line.startswith(f"test_leaky left process {pid} of {leaky.path}: ")
    assert not is_alive(pid)
