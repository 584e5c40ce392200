"""What the commands and the API say beside a reason's words."""

import json

from tests.support.homes import LOCAL_CONFIG


def reason_of(home, job):
    view = json.loads(home.cli("show", str(job), "--json").stdout)
    return view["reason"], view["reason_code"], view["reason_fields"]


def test_a_job_has_the_code_and_the_fields_of_its_reason(home):
    first = home.client.submit("sleep 300")
    second = home.client.submit("true", after=first.id)
    waiting = ("waiting for job 1 to end", "awaits-jobs", {"jobs": ["1"], "more": 0})
    assert reason_of(home, second) == waiting
    home.client.cancel(first)
    second.wait()
    assert reason_of(home, second)[1:] == ("dependency-cancelled", {"job": "1"})

    array = home.client.submit("exit 3", array=2)
    array.wait()
    words, code, fields = reason_of(home, array)
    assert (words, code) == ("2 of 2 members failed; 3.0: it exited with code 3", "members-ended")
    assert (fields["cause"]["code"], fields["cause"]["fields"]["exit_code"]) == ("exited", 3)


def test_run_warns_of_a_broken_config_until_it_is_mended(home):
    home.cli("run", "true")
    (home.path / "config.yaml").write_text("pools: [")
    # The first release's client knows the warning by these words.
    assert (
        "tidemill: The config is broken, so the last good one is still in force."
        in home.cli("run", "true").stderr
    )
    (home.path / "config.yaml").write_text(LOCAL_CONFIG)
    assert "last good one" not in home.cli("run", "true").stderr
