"""`init`, `doctor` and `iam-policy`, as far as they concern buckets."""

import json

from tests.support.homes import LOCAL_CONFIG
from tidemill.aws.s3_policy import bucket_statements
from tidemill.common.s3_address import S3Address
from tidemill.config.loader import load_config_file, parse_config


def test_init_makes_a_bucket_only_when_asked_and_never_half(s3, home):
    def buckets():
        return {each["Name"] for each in s3.client.list_buckets()["Buckets"]}

    def init(*flags, **settings):
        home.path.joinpath("config.yaml").unlink(missing_ok=True)
        return home.cli("init", "ec2", "--region", "us-east-1", *flags, **settings)

    before, path = buckets(), home.path / "config.yaml"
    assert "storage" in init().stderr and load_config_file(path).storage is None
    assert "exists already" in home.cli("init", "--region", "us-east-1", "--storage", "new", code=2).stderr
    assert "--storage" in init("--storage", "my-bucket", code=2).stderr and not path.exists()
    init("--storage", "new", code=2, env={"AWS_SECRET_ACCESS_KEY": "wrong"})
    init("--storage", s3.url("a b"))
    assert (load_config_file(path).storage, buckets()) == (S3Address(s3.bucket, "a b/"), before)
    init("--storage", "new")
    assert buckets() - before == {load_config_file(path).storage.bucket}


def test_doctor_tries_the_storage_and_leaves_nothing(s3, home):
    def findings(code, env=None):
        found = home.json("doctor", code=code, env=env)["findings"]
        return [(each["status"], each["message"]) for each in found if each["check"] == "storage"]

    home.configure(f"{LOCAL_CONFIG}storage: {s3.url('files')}\n")
    assert [status for status, _ in findings(0)] == ["ok", "warning"]
    assert s3.keys() == s3.uploads() == []

    statements = bucket_statements(S3Address(s3.bucket, "files/"), [], "")
    ((status, message),) = findings(1, s3.user({"Version": "2012-10-17", "Statement": statements[:-1]}))
    assert status == "error" and "DeleteObject" in message and "iam-policy" in message
    assert s3.keys() == s3.uploads() == []


def test_the_policy_can_delete_only_under_storage(home):
    home.configure("storage: s3://lab/tidemill\nbuckets: [s3://data]\n")
    statements = json.loads(home.cli("iam-policy", "--bucket", "s3://runs/a*").stdout)["Statement"]

    def reached(action):
        return [
            arn.removeprefix("arn:aws:s3:::")
            for x in statements
            if action in x["Action"]
            for arn in x["Resource"]
        ]

    assert reached("s3:DeleteObject") == ["lab/tidemill/tidemill-*"]
    assert reached("s3:PutObject") == ["data/*", "lab/tidemill/*", "runs/a${*}", "runs/a${*}/*"]
    assert reached("s3:ListBucket") == ["data", "lab", "runs"]


def test_s3_is_reached_with_the_profile_that_the_pools_agree_on():
    pools = "pools:\n  a: {provider: ec2, region: us-east-1, profile: lab}\n  here: {provider: local}\n"
    assert parse_config(pools).profile_for_s3 == "lab"
    assert parse_config(pools + "s3_profile: store\n").profile_for_s3 == "store"
    assert (
        parse_config(pools + "  b: {provider: ec2, region: us-east-1, profile: other}\n").profile_for_s3
        is None
    )
