import pytest

from tidemill.model.errors import InputError
from tidemill.model.resources import GIB
from tidemill.sim.traces import read_trace

HEADER = "submit_s,duration_s,cpus,memory_gib,gpus,nodes\n"
SACCT = "JobID|Submit|Elapsed|State|NNodes|NCPUS|ReqMem|AllocTRES\n"


def swf(submit_s=0, run_s=60, used=4, asked=-1, asked_kib=-1):
    return f"1 {submit_s} 5 {run_s} {used} -1 -1 {asked} -1 {asked_kib} 1 1 1 -1 1 -1 -1 -1\n"


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "trace").write_text(text)
        trace = read_trace(tmp_path / "trace", **options)
        return trace.skipped, [
            (
                j.row,
                j.submit_s,
                j.duration_s,
                j.spec.need.millicpus,
                j.spec.need.memory_bytes / GIB,
                j.spec.need.milligpus,
                j.spec.nodes,
            )
            for j in trace.jobs
        ]

    return read


def test_a_csv_has_the_defaults_of_a_submit(read):
    text = HEADER + "9,60,0.5,3,0.07,2\n0,1.5,4,,,\n0,0,0,0,1.5,1\n"
    assert read(text)[1] == [(0, 9, 60, 500, 3, 70, 2), (1, 0, 1.5, 4000, 4, 0, 1), (2, 0, 0, 1, 0, 2000, 1)]


def test_a_spreadsheets_header_is_not_taken_for_slurms(read):
    assert len(read("Submit S,Duration S,cpus,Memory Gib,gpus,nodes\n0,1,1,1,0,1\n")[1]) == 1


def test_a_plan_needs_no_times(read):
    assert read("cpus,memory_gib,gpus\n2,4,1\n", timed=False)[1] == [(0, 0, 0, 2000, 4, 1000, 1)]


def test_swf_prefers_what_was_asked_and_keeps_the_numbers_of_rows(read):
    text = "; Computer: a cluster\n" + swf(run_s=-1) + swf(7, asked=8, asked_kib=1 << 19) + "\n" + swf(9)
    assert read(text) == (1, [(1, 7, 60, 8000, 4, 0, 1), (2, 9, 60, 4000, 4, 0, 1)])


def test_a_wide_swf_job_becomes_a_gang_of_the_clusters_nodes(read):
    assert read("; MaxNodes: 10\n; MaxProcs: 160\n" + swf(used=40))[1] == [(0, 0, 60, 14_000, 14, 0, 3)]


def test_sacct_with_nothing_but_steps_is_refused_and_not_read_as_no_jobs(read):
    with pytest.raises(InputError, match="every JobID has a point"):
        read("JobID|Submit|Elapsed|NCPUS\n11.0|2024-01-05T10:00:00|00:10:00|4\n")


def test_sacct_skips_steps_and_jobs_that_have_not_run(read):
    text = SACCT + (
        "7|2026-03-01T10:00:00|1-01:00:05|COMPLETED|2|16|64G|cpu=16,gres/gpu:a100=4,gres/gpu=4,mem=64G,node=2\n"
        "7.batch|2026-03-01T10:00:09|1-01:00:05|COMPLETED|1|8||cpu=8,mem=32G,node=1\n"
        "8|2026-03-01T10:00:30|00:00:00|CANCELLED by 1|1|1|1G|\n"
        "9|2026-03-01T10:00:40|00:10:00|RUNNING|1|1|1G|cpu=1\n"
        "10_3|2026-03-01T10:01:00|02:30|FAILED|1|4|512Mc|\n"
    )
    assert read(text) == (2, [(0, 0, 90_005, 8000, 32, 2000, 2), (3, 60, 150, 4000, 2, 0, 1)])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (HEADER + "0,60,1,1,0,1\n0,-5,1,1,0,1\n", "line 3: duration_s"),
        (HEADER + "0,,1,1,0,1\n", "line 2: duration_s"),
        (HEADER + "0,60,1,1,0,1.5\n", "line 2: nodes"),
        (HEADER + "1e300,60,1,1,0,1\n", "line 2: submit_s"),
        (HEADER.replace("memory_gib", "memroy_gib") + "0,60,1,1,0,1\n", "memory_gib"),
        (swf() + "1 2 3\n", "line 2: .* 18 numbers"),
        (swf() + swf(run_s="nan"), "line 2"),
        ("JobID    JobName  Partition\n-----  -----  -----\n", "--parsable2"),
        (SACCT + "1|yesterday|00:01|COMPLETED|1|1|1G|\n", "line 2: .* not a time"),
        (SACCT + "1|2026-03-01T10:00:00|00:01|COMPLETED|1|1|lots|\n", "line 2: .* memory"),
        (SACCT + "1|2\n", "line 2: .* fields"),
    ],
)
def test_a_mistake_is_named_with_its_line(read, text, words):
    with pytest.raises(InputError, match=words):
        read(text)


def test_a_row_is_resumable_as_a_spreadsheet_would_say_it(tmp_path):
    def read(*cells):
        rows = [f"0,60,1,1,0,{cell},0.5" for cell in cells]
        header = "submit_s,duration_s,cpus,memory_gib,gpus,resumable,checkpoint_gib"
        (tmp_path / "jobs.csv").write_text("\n".join([header, *rows]))
        return read_trace(tmp_path / "jobs.csv").jobs

    jobs = read("1", "TRUE", "1.00", "yes", "0", "FALSE", "")
    assert [job.spec.resumable for job in jobs] == [True] * 4 + [False] * 3
    assert jobs[0].checkpoint_bytes == 1 << 29
    with pytest.raises(InputError, match="line 3: resumable: '2' is not 0 or 1"):
        read("1", "2")
