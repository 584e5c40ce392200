"""How `--input` is read, before anything is sent."""

from dataclasses import replace

import pytest

from tidemill.config.jobs.job_checks import check_request
from tidemill.config.jobs.jobs_file import read_jobs_file
from tidemill.config.jobs.parsing import parse_options
from tidemill.model.errors import InputError
from tidemill.model.spec import JobRequest

SIGNED = "https://me:hush@host/a.bin?X-Amz-Signature=hush"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_list_a_mapping_and_a_jobs_file_give_the_same(tmp_path):
    (tmp_path / "jobs.yaml").write_text(
        "jobs:\n- command: x\n  inputs:\n    data/: s3://bkt/a=b/\n    ./w.pt: ../w.pt\n"
    )
    specs = [
        parse_options("x", {"input": ["data/=s3://bkt/a=b/", "./w.pt=../w.pt"]}).spec,
        parse_options("x", {"inputs": {"data/": "s3://bkt/a=b/", "w.pt": "../w.pt"}}).spec,
        read_jobs_file(tmp_path / "jobs.yaml")[0].spec,
    ]
    assert {spec.inputs for spec in specs} == {("data/=s3://bkt/a=b/", "w.pt=../w.pt")}
    check_request(JobRequest(specs[0]))


def test_a_projects_inputs_stay_unless_the_job_names_their_paths(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/tidemill.toml").write_text('[inputs]\na = "s3://bkt/a"\nb = "../b"\n')
    job = parse_options("x", {"workdir": "project", "input": "a=mine"})
    assert job.spec.inputs == (f"b={tmp_path.resolve()}/project/../b", "a=mine")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"input": "s3://bkt/key"}, "write PATH=SOURCE"),
        ({"input": SIGNED}, "write PATH=SOURCE"),
        ({"input": "data="}, "write PATH=SOURCE"),
        ({"input": f"../data={SIGNED}"}, "leads out of the workdir"),
        ({"input": "/data=x"}, "is absolute"),
        ({"input": ".=x"}, "the whole working copy"),
        ({"input": "a\nb=x"}, "cannot be a file's name"),
        ({"input": {"a=b": "x"}}, "cannot have '='"),
        ({"input": ["a=x", "a=y"]}, "overlaps the input"),
        ({"input": ["a/b=x", "a=y"]}, "overlaps the input"),
        ({"input": "a/b=x", "checkpoint": "a"}, "overlaps the checkpoint"),
        ({"input": "a=x", "in_place": True}, "an in-place job has none"),
        ({"input": "a=s3://"}, "a bucket's name"),
        ({"input": "a=s3://bkt/a/../b"}, "`..`"),
        ({"input": "a=gs://bkt/a"}, "not gs://"),
        ({"input": "a=https://?hush"}, "names no host"),
        ({"input": f"a={SIGNED.replace('https', 'http')}"}, "Give an https:// address"),
        ({"input": "{n}=x", "each": [{"n": 1}]}, "only after the '='"),
        ({"input": "a=s3://bkt/{n}", "each": [{"n": 1}, {"n": ""}]}, "empty for member 1"),
        ({"input": "a=s3://bkt/{n}", "each": [{"n": ".."}]}, "`..`"),
        ({"input": "a=s3://bkt/{shrad}", "each": [{"shard": 1}]}, "Did you mean {shard}"),
    ],
)
def test_a_mistake_is_named_and_no_secret_is_shown(options, words):
    with pytest.raises(InputError) as caught:
        parse_options("x", options)
    assert words in str(caught.value)
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize("sent", ["a/../../b=x", "a/../b=x", "a//b=x", "/a=x"])
def test_the_server_takes_only_plain_paths(sent):
    with pytest.raises(InputError):
        check_request(JobRequest(replace(parse_options("x", {}).spec, inputs=(sent,))))
