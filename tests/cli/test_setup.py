import json
import tempfile

import pytest
from click.testing import CliRunner

from tests.providers.rig import EC2_POOL, FEW_TYPES, Rig
from tidemill.cli.commands import setup
from tidemill.config.home import Home
from tidemill.config.loader import load_config
from tidemill.model.errors import InputError, TidemillError


def invoke(command, *arguments):
    return CliRunner().invoke(command, arguments, catch_exceptions=False)


def configure(**settings):
    Home.from_env().ensure().config_file.write_text(json.dumps({"pools": {"cloud": EC2_POOL | settings}}))


def examine(*arguments):
    result = invoke(setup.doctor, "--json", *arguments)
    report = json.loads(result.stdout)
    assert result.exit_code == (0 if report["ok"] else 1)
    return report["findings"]


def troubles():
    return {f["check"]: (f["status"], f["message"]) for f in examine() if f["status"] != "ok"}


@pytest.fixture
def account(cloud):
    cloud.sell_only(*FEW_TYPES)
    return cloud


def test_init_writes_a_small_budget_and_never_overwrites():
    invoke(setup.init, "ec2", "--region", "eu-west-1", "--profile", "007")
    config = load_config(Home.from_env())
    pool = config.pools["cloud"]
    assert (pool.region, pool.profile, pool.max_nodes, config.budget.fleet.daily_usd) == (
        "eu-west-1",
        "007",
        4,
        20,
    )
    assert pool.environment == "auto"
    with pytest.raises(InputError, match="exists already"):
        invoke(setup.init, "local")
    assert load_config(Home.from_env()) == config


def test_init_takes_several_regions():
    invoke(setup.init, "ec2", "--region", "eu-west-1, us-east-1,US-EAST-2")
    assert load_config(Home.from_env()).pools["cloud"].regions.keys() == {
        "eu-west-1",
        "us-east-1",
        "us-east-2",
    }


@pytest.mark.parametrize("arguments", [["ec2"], ["ec2", "--region", "us-east-1\nbudget: {}"]])
def test_init_without_a_good_region_writes_nothing(arguments):
    with pytest.raises(InputError, match="region"):
        invoke(setup.init, *arguments)
    assert not Home.from_env().config_file.exists()


def test_a_local_config_needs_no_account():
    invoke(setup.init, "local")
    assert "0 errors" in invoke(setup.doctor).stdout


def test_doctor_passes_a_sound_account_and_makes_nothing(account):
    invoke(setup.init, "ec2", "--region", "us-east-1")
    findings = examine()
    assert {finding["status"] for finding in findings} == {"ok"}
    assert {"credentials", "region", "network", "image", "permissions", "quota", "address"} < {
        f["check"] for f in findings
    }
    assert account.leftovers() == account.launched() == []
    assert "ec2:RunInstances" in invoke(setup.iam_policy).stdout


def test_doctor_gives_a_new_account_its_cures(account, tmp_path):
    Rig(tmp_path, EC2_POOL, "lost-home").launch()
    configure(instance_types=["c6a.large", "g5.xlarge"], market="spot", image="al2023-*")
    account.set_quota(0, "g", "spot")
    account.my_address = None
    account.fail("CreateSecurityGroup", "UnauthorizedOperation")
    account.fail("GetProducts", "AccessDeniedException")
    found = troubles()
    for check, status, words in [
        ("quota", "warning", "--quota-code L-3819A6DF --desired-value 32"),
        ("spot role", "warning", "create-service-linked-role"),
        ("address", "error", "Set ssh_cidrs"),
        ("permissions", "error", "tidemill iam-policy"),
        ("image", "warning", "ec2-user"),
        ("offers", "warning", "built-in price table"),
        ("other homes", "warning", "tidemill down --home-id lost-home"),
    ]:
        assert found[check][0] == status
        assert words in found[check][1]


@pytest.mark.parametrize(
    ("target", "public_ip", "status", "words"),
    [
        (None, True, "error", "no route to the internet, so this machine cannot reach"),
        ("NatGatewayId", True, "error", "NAT gateway, so this machine cannot reach"),
        ("GatewayId", True, "ok", "internet gateway"),
        (None, False, "warning", "cannot download"),
        ("GatewayId", False, "warning", "cannot download"),
        ("NatGatewayId", False, "ok", "NAT gateway"),
    ],
)
def test_doctor_reads_a_subnets_own_routes(account, target, public_ip, status, words):
    ec2 = account.client()
    subnet = ec2.describe_subnets()["Subnets"][0]
    table = ec2.create_route_table(VpcId=subnet["VpcId"])["RouteTable"]["RouteTableId"]
    ec2.associate_route_table(RouteTableId=table, SubnetId=subnet["SubnetId"])
    gateways = {
        "GatewayId": ec2.describe_internet_gateways()["InternetGateways"][0]["InternetGatewayId"],
        "NatGatewayId": ec2.create_nat_gateway(SubnetId=subnet["SubnetId"])["NatGateway"]["NatGatewayId"],
    }
    if target:
        ec2.create_route(RouteTableId=table, DestinationCidrBlock="0.0.0.0/0", **{target: gateways[target]})
    configure(subnets=[subnet["SubnetId"]], public_ip=public_ip)
    (finding,) = (f for f in examine() if f["check"] == "routes")
    assert finding["status"] == status
    assert finding["message"].startswith(subnet["SubnetId"])
    assert words in finding["message"]


def test_an_earlier_policy_leaves_only_warnings(account):
    configure()
    account.fail("DescribeRouteTables", "UnauthorizedOperation")
    account.fail("GetAccountPlanState", "AccessDeniedException")
    assert {check: status for check, (status, _) in troubles().items()} == dict.fromkeys(
        ("routes", "plan"), "warning"
    )


def test_the_free_plans_cure_works(account, tmp_path):
    account.sell_only(*FEW_TYPES, "c7i-flex.large")
    account.account.plan = "FREE"
    configure()
    status, message = troubles()["plan"]
    assert status == "error"
    assert "`instance_types: [c7i-flex.large, t3.micro]`" in message
    with pytest.raises(TidemillError, match=r"free plan.*c7i-flex\.large"):
        Rig(tmp_path, EC2_POOL).launch()
    configure(instance_types=["c7i-flex.large", "t3.micro"])
    assert troubles() == {}
    assert Rig(tmp_path, EC2_POOL | {"instance_types": ["c7i-flex.large"]}).launch()


def test_types_that_the_default_gpu_image_cannot_drive_are_not_offered(account, tmp_path):
    account.sell_only("g5.xlarge", "p3dn.24xlarge", "g4ad.xlarge")

    def offered(**settings):
        pool = {"provider": "ec2", "region": "us-east-1", **settings}
        return {offer.instance_type for offer in Rig(tmp_path, pool).offers()}

    assert offered() == offered(instance_types=["g*", "p*"]) == offered(setup="true") == {"g5.xlarge"}
    assert "p3dn.24xlarge" in offered(image="al2023-*") & offered(instance_types=["p3dn.*"], setup="true")
    with pytest.raises(TidemillError, match=r"no driver for p3dn\.24xlarge\. Set image"):
        offered(instance_types=["p3dn.*"])
    configure(instance_types=["g5.*", "p3dn.*"])
    assert "p3dn.* will not be rented" in troubles()["image"][1]


def test_launch_rents_nothing_that_the_budget_forbids(account):
    config = {"pools": {"cloud": EC2_POOL | {"instance_types": ["g5.xlarge"]}}, "budget": {"hourly_usd": 0.1}}
    Home.from_env().ensure().config_file.write_text(json.dumps(config))
    launch = examine("--launch")[-1]
    assert launch["status"] == "error"
    assert "budget.hourly_usd allows no type with GPUs" in launch["message"]
    assert account.launched() == []


def test_a_quota_that_allows_nothing_is_an_error(account):
    configure(instance_types=["g5.xlarge"])
    account.set_quota(0, "g")
    assert troubles()["quota"][0] == "error"


def test_bad_credentials_end_the_checks_and_nothing_is_launched(account):
    configure()
    account.expired_keys.add("testing")
    credentials, launch = examine("--launch")
    assert "aws configure" in credentials["message"]
    assert launch["message"].startswith("not tried")


def test_a_launch_that_fails_says_why_and_still_cleans_up(account, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr("tidemill.cli.commands.trial.MAX_EXTRA_WAIT_S", 0)
    configure(boot_timeout="1s")
    account.sell_out()
    *_, launch, clean_up = examine("--launch")
    assert (launch["status"], clean_up["status"]) == ("error", "ok")
    assert "still queued" in launch["message"]
    assert account.leftovers() == []


def test_launch_proves_the_cycle_and_leaves_nothing(booting_cloud, tmp_path, monkeypatch):
    booting_cloud.sell_only(*FEW_TYPES)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    configure(
        min_nodes=3,
        efs=True,
        boot_timeout="2m",
        environment="auto",
        instance_types=["c6a.large", "g5.xlarge"],
    )
    findings = examine("--launch")
    checks = ("launch", "clean-up", "GPU launch", "clean-up")
    assert [(f["check"], f["status"]) for f in findings[-4:]] == [(one, "ok") for one in checks], findings
    plain, with_gpu = booting_cloud.launched()
    assert (plain.type, with_gpu.type) == ("c6a.large", "g5.xlarge")
    assert "Deep Learning" in with_gpu.image.name
    assert booting_cloud.leftovers() == list(tmp_path.iterdir()) == []
