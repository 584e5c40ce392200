import json
import stat
from pathlib import Path

import pytest

from tidemill.config.config_file import CONFIG
from tidemill.config.home import Home
from tidemill.config.loader import config_stamp, load_config, parse_config, register_pool
from tidemill.config.pools import COMMON_KEYS
from tidemill.config.providers import PROVIDERS, definition_of
from tidemill.model.errors import ConflictError, ForbiddenError, InputError
from tidemill.model.policy import Budget, Limits
from tidemill.model.resources import GIB, MIB
from tidemill.providers.ec2.settings import Credentials, Disk, Ec2Site

CLOUD = "pools:\n  cloud:\n    provider: ec2\n    region: us-east-1\n"
KEYS = {"access_key_id": "AKIAEXAMPLE", "secret_access_key": "hunter2"}


def cloud(*lines):
    return parse_config(CLOUD + "".join(f"    {line}\n" for line in lines)).pools["cloud"]


@pytest.fixture
def home(tmp_path):
    home = Home(tmp_path / "home").ensure()
    home.config_file.write_text(CLOUD + "    min_nodes: 1\n    max_nodes: 4\n  here: {provider: local}\n")
    return home


def test_with_no_file_there_is_one_local_pool_that_never_stops(tmp_path):
    config = load_config(Home(tmp_path / "none"))
    pool = config.policy().pools["local"]
    assert config.queues == {"default": ("local",)}
    assert (pool.site, pool.capabilities.is_controller_host, pool.max_nodes, pool.keep_stopped_s) == (
        "local",
        True,
        1,
        0,
    )
    assert config.pools["local"].cpus is None


def test_a_whole_config(home):
    (home.path / "p.csv").touch()
    home.config_file.write_text(
        "x-common: &common {provider: ec2, region: us-east-1}\n"
        "pools:\n"
        "  no: {provider: local, cpus: 4, memory: 8GiB, gpu_model: a10g}\n"
        "  007: {<<: *common, profile: lab, market: spot-first, max_price: '2,50', idle-timeout: 1h30m}\n"
        "queues: {on: 007}\n"
        "budget: {hourly_usd: 20, on_exceed: stop, per_user: 50}\n"
        "prices: p.csv\nnotify: {webhook: 'https://example.com/hunter2'}\n"
        "retention: 7d\nlimits: {log_size: 5M}\n"
    )
    config = load_config(home)
    local, ec2 = config.pools["no"], config.pools["007"]
    assert (local.cpus, local.memory_bytes, local.gpu_model) == (4, 8 * GIB, "A10G")
    assert (ec2.market, ec2.max_price, ec2.idle_timeout_s) == ("spot-first", 2.5, 5400)
    assert ec2.site.key == "ec2:us-east-1:lab"
    assert config.queues == {"default": ("no", "007"), "on": ("007",)}
    assert config.budget == Budget(Limits(hourly_usd=20), Limits(monthly_usd=50), "stop")
    assert (config.prices, config.retention_s, config.max_log_bytes) == (
        home.path / "p.csv",
        7 * 86400,
        5 * MIB,
    )
    assert config.webhook == "https://example.com/hunter2"
    assert "hunter2" not in repr(config)


@pytest.mark.parametrize(
    ("line", "attribute", "value"),
    [
        ("lease:", "lease_s", 900),
        ("keep_stopped: 0s", "keep_stopped_s", 0),
        ("disk: 200GiB", "disk", Disk(200 * GIB)),
        ("disk: 200", "disk", Disk(200 * GIB)),
        ("disk: {size: 1T, iops: 4000, throughput: 250}", "disk", Disk(1024 * GIB, "gp3", 4000, 250)),
        ("efs: fs-123", "efs", "fs-123"),
        ("efs: true", "efs", True),
        ("public_ip: no", "public_ip", False),
        ("zones: us-east-1a, us-east-1b", "zones", ("us-east-1a", "us-east-1b")),
        ("ssh_cidrs: 203.0.113.7", "ssh_cidrs", ("203.0.113.7/32",)),
        ("image_owner: 099720109477", "image_owner", "099720109477"),
        ("tags: {on: no, v: 1.10, blank: }", "tags", {"on": "no", "v": "1.10", "blank": ""}),
        ("market: On Demand", "market", "on-demand"),
        ("market: spot", "arch", "x86_64"),
        ("instance_types: c7g.*", "arch", None),
        ("arch: any", "arch", None),
        ("arch: aarch64", "arch", "arm64"),
        (
            "launch_overrides: {CpuOptions: {CoreCount: 2}, EbsOptimized: yes, LaunchTemplate: {Version: 3}}",
            "launch_overrides",
            {"CpuOptions": {"CoreCount": 2}, "EbsOptimized": True, "LaunchTemplate": {"Version": "3"}},
        ),
    ],
)
def test_the_forms_of_a_pools_keys(line, attribute, value):
    assert getattr(cloud(line), attribute) == value


def test_ssh_may_be_opened_to_everyone_in_so_many_words():
    assert cloud("ssh_cidrs: [0.0.0.0/0]").ssh_cidrs == ("0.0.0.0/0",)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("max_node: 3", "unknown key. Did you mean 'max_nodes'"),
        ("market: spto", "Did you mean 'spot'"),
        ("cpus: 4", "for local pools"),
        ("min_nodes: 21", "above max_nodes"),
        ("max_nodes: 1.5", "whole number"),
        ("max_price: .nan", "finite"),
        ("idle_timeout: -5m", "negative"),
        ("idle_timeout: soon", "such as 30s"),
        ("ssh_cidrs: [203.0.113.7/2]", "open SSH"),
        ("ssh_cidrs: [203.0.113.7/0]", "open SSH"),
        ("ssh_cidrs: [10.0.0.300]", "an address or a network"),
        ("ssh_cidrs: [10.0.0.7/24]", "ambiguous"),
        ("tags: {'Tidemill:home': x}", "reserved"),
        ("tags: {'aws:x': x}", "reserved"),
        ("zones: [eu-west-1a]", "not in us-east-1"),
        ("disk: {type: gp2, throughput: 200}", "only gp3"),
        ("disk: {type: io2}", "needs iops"),
        ("efs: /mnt", "file system's id"),
        ("ssh_user: 'a; b'", "user's name"),
        ("Region: us-east-2", "duplicate"),
        ("launch_overrides: {InstanceType: x}", "Use the pool's instance_types"),
        ("launch_overrides: {DisableApiTermination: true}", "give such a machine back"),
        ("launch_overrides: {TagSpecifications: [{Tags: [{Key: 'tidemill:home'}]}]}", "reserved"),
        (f"credentials: {json.dumps(KEYS)}", "AWS profile"),
    ],
)
def test_a_bad_pool_key_is_refused_with_its_line(line, cause):
    with pytest.raises(InputError, match=f"^config.yaml, line 5: pools.cloud.*{cause}") as caught:
        cloud(line)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("- a", "expected a mapping"),
        ("pool: {}", "line 1: pool: unknown key. Did you mean 'pools'"),
        ("pools: {}", "there is no pool"),
        ("pools:\n  a: {cpus: 2}", "line 2: pools.a: 'provider' is missing"),
        ("pools:\n  a:\n    provder: local", "line 3: .*Did you mean 'provider'"),
        ("pools:\n  ../a: {provider: local}", "line 2: .*letters, digits"),
        ("pools:\n  a: {provider: local, region: us-east-1}", "for ec2 pools"),
        ("pools:\n  a: {provider: local, memory: 8}", "no unit"),
        (CLOUD + "queues:\n  q:\n  - cloud\n  - clod", r"line 8: queues.q\[1\]: .*Did you mean 'cloud'"),
        ("queues: {q: []}", "has no pool"),
        ("budget: {daily_usd: -1}", "budget.daily_usd: expected a number from 0"),
        ("prices: absent.csv", "there is no file"),
        ("notify: {webhook: 'file:///x'}", "https://"),
    ],
)
def test_a_bad_config_is_refused(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_config(text)


def test_a_missing_region_comes_from_the_aws_settings(monkeypatch):
    text = "pools: {a: {provider: ec2}}"
    monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-west-2")
    assert parse_config(text).pools["a"].site.key == "ec2:eu-west-2"
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    monkeypatch.delenv("AWS_REGION", raising=False)
    with pytest.raises(InputError, match="'region' is missing"):
        parse_config(text)


def test_the_hash_follows_only_what_is_baked_into_a_machine():
    plain = cloud().config_hash
    for line in (
        "max_nodes: 3",
        "max_price: 1",
        "idle_timeout: 1s",
        "instance_types: g5.*",
        "ssh_cidrs: 10.0.0.1",
    ):
        assert cloud(line).config_hash == plain
    baked = (
        "image: ami-1",
        "disk: 50G",
        "setup: make",
        "user_data: x",
        "iam_profile: p",
        "efs: true",
        "lease: 1h",
    )
    assert len({plain, *(cloud(line).config_hash for line in baked)}) == len(baked) + 1


def test_a_registered_pool_follows_its_base_and_joins_no_queue(home):
    register_pool(home, "mine", {"base": "cloud", "image": "ami-1"}, trusted=False)
    home.config_file.write_text(home.config_file.read_text().replace("max_nodes: 4", "max_nodes: 9"))
    config = load_config(home)
    pool = config.pools["mine"]
    assert (pool.image, pool.region, pool.min_nodes, pool.max_nodes) == ("ami-1", "us-east-1", 0, 9)
    assert config.policy().pools["mine"].base == "cloud"
    assert config.queues == {"default": ("cloud", "here")}


def test_a_registered_pool_that_is_damaged_or_lost_its_base_is_ignored(home):
    register_pool(home, "mine", {"base": "cloud"}, trusted=True)
    (home.pools_dir / "broken.json").write_text("{")
    home.config_file.unlink()
    assert list(load_config(home).pools) == ["local"]


def test_explicit_keys_are_stored_privately_and_never_shown(home):
    settings = {"provider": "ec2", "region": "us-east-1"}
    register_pool(home, "theirs", {**settings, "credentials": KEYS}, trusted=True)
    pool = load_config(home).pools["theirs"]
    assert pool.site.credentials == Credentials("AKIAEXAMPLE", "hunter2")
    assert Ec2Site.from_json(json.loads(json.dumps(pool.site.to_json()))) == pool.site
    assert pool.site.key != cloud().site.key
    assert pool.config_hash == cloud().config_hash
    assert not any(key in repr((pool, pool.site, pool.credentials)) for key in KEYS.values())
    assert [stat.S_IMODE(path.stat().st_mode) for path in home.pools_dir.iterdir()] == [0o600]


@pytest.mark.parametrize(
    "settings",
    [
        {"provider": "ec2", "region": "us-east-1"},
        {"base": "here"},
        {"base": "cloud", "launch_overrides": {"BlockDeviceMappings": [{"Ebs": {"DeleteOnTermination": 0}}]}},
        {"base": "cloud", "iam_profile": "admin"},
        {"base": "cloud", "Max-Price": 99},
        {"base": "cloud", "credentials": KEYS},
        {"base": "cloud", "launch_overrides": {"IamInstanceProfile": {"Name": "admin"}}},
        {"base": "cloud", "launch_overrides": None, "launch-overrides": {"KeyName": "mine"}},
    ],
)
def test_an_untrusted_caller_may_not_leave_the_admins_bounds(home, settings):
    with pytest.raises(ForbiddenError):
        register_pool(home, "mine", settings, trusted=False)
    assert "mine" not in load_config(home).pools


def test_an_untrusted_caller_may_repeat_a_pool_but_not_change_it(home):
    for _ in range(2):
        register_pool(home, "adas", {"base": "cloud", "image": "ami-1"}, trusted=False)
    with pytest.raises(ForbiddenError, match="other settings"):
        register_pool(home, "adas", {"base": "cloud", "image": "ami-2"}, trusted=False)
    assert load_config(home).pools["adas"].image == "ami-1"


def test_names_that_are_taken_or_unsafe_are_refused(home):
    register_pool(home, "admins", {"base": "cloud", "iam_profile": "p"}, trusted=True)
    with pytest.raises(ForbiddenError, match="by an admin"):
        register_pool(home, "admins", {"base": "cloud"}, trusted=False)
    with pytest.raises(ConflictError):
        register_pool(home, "cloud", {"provider": "local"}, trusted=True)
    with pytest.raises(InputError, match="letters, digits"):
        register_pool(home, "../x", {"provider": "local"}, trusted=True)


def test_the_stamp_changes_with_each_input_and_only_then(home):
    stamps = [config_stamp(home)]
    for change in (
        lambda: home.config_file.write_text(CLOUD + "prices: p.csv\n"),
        lambda: (home.path / "p.csv").write_text("a"),
        lambda: (home.path / "p.csv").write_text("ab"),
        lambda: register_pool(home, "mine", {"base": "cloud"}, trusted=True),
        lambda: register_pool(home, "mine", {"base": "cloud", "monitoring": True}, trusted=True),
    ):
        change()
        stamps.append(config_stamp(home))
    assert len(set(stamps)) == len(stamps)
    register_pool(home, "mine", {"monitoring": True, "base": "cloud"}, trusted=True)
    assert config_stamp(home) == stamps[-1]


def test_the_manual_has_every_key_and_its_example_loads():
    manual = (Path(__file__).parents[2] / "docs/reference/config.md").read_text()
    keys = ["provider", "base", *(key.name for key in COMMON_KEYS)]
    keys += [key.name for provider in PROVIDERS for key in definition_of(provider).keys]
    keys += [key.replace("-", "_") for key in CONFIG.schema["properties"]]
    assert [key for key in keys if f"`{key}`" not in manual] == []
    assert list(parse_config(manual.split("```yaml")[1].split("```")[0]).pools) == ["here", "cloud"]


def test_a_providers_own_keys_reach_the_policy():
    policy = cloud("market: spot", "keep_stopped: 1m", "lease: 2m", "hold_results: 3m", "efs: true").policy()
    assert (policy.keep_stopped_s, policy.lease_s, policy.hold_results_s) == (60, 120, 180)
    assert (policy.market, policy.shares_files, policy.site) == ("spot", True, "ec2:us-east-1")
    assert parse_config("pools: {a: {provider: local, allow_remote: true}}").policy().pools["a"].allow_remote
