import time
from datetime import datetime, timedelta, timezone

import pytest

from tidemill.config.jobs.job_checks import check_request
from tidemill.config.jobs.parsing import parse_options
from tidemill.model.deadlines import deadline_at
from tidemill.model.errors import InputError
from tidemill.model.spec import JobRequest

NOON = datetime(2099, 1, 31, 12, tzinfo=timezone.utc)


@pytest.fixture(autouse=True)
def two_hours_east(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "EET-2")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("typed", "at"),
    [
        ("1h30m", 6400),
        (90, 1090),
        (timedelta(days=1), 87400),
        (NOON, NOON.timestamp()),
        ("2099-01-31T12:00Z", NOON.timestamp()),
        ("2099-01-31 12:00:00 UTC", NOON.timestamp()),
        ("2099-01-31T07:00:00.000-0500", NOON.timestamp()),
        ("2099-01-31 14:00", NOON.timestamp()),
        ("2099-01-31", NOON.timestamp() - 14 * 3600),
    ],
)
def test_a_deadline_is_a_time_from_the_submit_or_a_date(typed, at):
    spec = parse_options("true", {"deadline": typed, "duration": "1m"}, defaults=False).spec
    check_request(JobRequest(spec))
    assert deadline_at(spec.deadline, 1000) == at


@pytest.mark.parametrize(
    ("deadline", "duration", "words"),
    [
        ("8h", None, "Add `duration`"),
        ("2020-01-01", "1h", "in the past"),
        ("-1h", "1h", "in the past"),
        ("0s", "1h", "in the past"),
        ("17:00", "1h", "a time of day or a length of time"),
        ("17:00:00", "1h", "a time of day or a length of time"),
        ("2099-02-30", "1h", "not a real date"),
        ("9999-12-31T23:59-12:00", "1h", "not a real date"),
        ("01/02/2099", "1h", "such as 2030-01-31T09:00"),
        (True, "1h", "such as 36h"),
    ],
)
def test_any_other_is_refused(deadline, duration, words):
    with pytest.raises(InputError, match=f"--deadline.*{words}"):
        parse_options("true", {"deadline": deadline, "duration": duration}, defaults=False)
