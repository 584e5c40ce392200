import os
from pathlib import Path

import pytest

from benchmarks.cost.audit import audit_plan
from benchmarks.cost.bound import lower_bound_usd
from benchmarks.cost.data import burst_of, read_jobs, read_types
from benchmarks.cost.product import Tidemill


@pytest.mark.parametrize("trace", ["philly-2017.csv", "metacentrum-2013.csv"])
def test_a_real_burst_is_planned_within_two_percent_of_the_bound(tmp_path, trace):
    if not os.environ.get("TIDEMILL_TEST_DATA"):
        pytest.skip("TIDEMILL_TEST_DATA does not name the folder of traces")
    data = Path(os.environ["TIDEMILL_TEST_DATA"])
    prices = data / "prices-us-east-1.csv"
    types = read_types(prices)
    jobs = burst_of(read_jobs(data / "traces" / trace, types))
    plan = Tidemill(tmp_path / "home", prices, types).plan(jobs)
    assert 1 - 1e-6 <= audit_plan(plan, jobs, types) / lower_bound_usd(jobs, types) < 1.02
