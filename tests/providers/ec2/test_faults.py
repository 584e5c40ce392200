import socket

import pytest

from tidemill.providers import call_counts
from tidemill.providers.base import ProviderError


def failure_of(function, *arguments, **keywords):
    with pytest.raises(ProviderError) as raised:
        function(*arguments, **keywords)
    return raised.value.failure


def test_each_error_is_one_attempt_with_a_fault_and_a_cure(cloud, rig):
    one = rig()
    parameters = one.prepare()
    for code, message, fault, words in [
        ("InsufficientInstanceCapacity", "", "sold-out", "instance_types"),
        ("UnfulfillableCapacity", "", "sold-out", "zones"),
        ("SpotMaxPriceTooLow", "", "sold-out", "MaxPrice"),
        ("Unsupported", "", "unsupported", "zones"),
        ("InsufficientFreeAddressesInSubnet", "", "subnet-full", "Add a subnet"),
        ("MaxSpotInstanceCountExceeded", "", "quota", "--quota-code L-34B43A08"),
        ("VolumeLimitExceeded", "", "quota", "Service Quotas"),
        ("RequestLimitExceeded", "", "throttled", "RequestLimitExceeded"),
        ("InternalError", "", "unknown", "InternalError"),
        (
            "UnauthorizedOperation",
            "No. Encoded authorization failure message: xyz",
            "denied",
            "No. `tidemill iam",
        ),
        ("AuthFailure", "", "denied", "aws sso login"),
        ("PendingVerification", "", "denied", "verifying"),
        ("AuthFailure.ServiceLinkedRoleCreationNotPermitted", "", "denied", "create-service-linked-role"),
        ("InvalidParameterValue", "iamInstanceProfile.name is invalid", "invalid", "iam_profile"),
        ("InvalidParameterCombination", "Not eligible for Free Tier", "denied", "paid plan"),
        ("InvalidGroup.NotFound", "sg-123 does not exist", "invalid", "security_groups"),
        ("TagLimitExceeded", "", "invalid", "doctor"),
        ("IdempotentInstanceTerminated", "", "spent-token", "us-east-1"),
    ]:
        cloud.calls.clear()
        errors_before = call_counts.failed().get(("RunInstances", code), 0)
        cloud.fail("RunInstances", code, message)
        failure = failure_of(one.provider.launch, parameters)
        assert (code, failure.fault, len(cloud.calls_to("RunInstances"))) == (code, fault, 1)
        assert words in failure.message
        assert call_counts.failed()["RunInstances", code] == errors_before + 1


def test_a_quota_error_gives_the_limit_and_the_command_also_on_a_restart(cloud, rig):
    one = rig(instance_types=["g5.xlarge"])
    ids = one.launch()
    one.provider.stop(ids)
    one.states()
    cloud.set_quota(0, "g")
    for failure in (failure_of(one.launch), failure_of(one.provider.start, ids)):
        assert (failure.fault, failure.quota_vcpus) == ("quota", 0)
        assert "--quota-code L-DB2E81BA --desired-value 32 --region us-east-1" in failure.message


def test_a_lost_reply_is_settled_by_the_same_parameters_after_a_restart(cloud, rig):
    one = rig()
    parameters = one.prepare(3)
    cloud.lose_reply("RunInstances")
    assert failure_of(one.provider.launch, parameters).fault == "unknown"
    one.restart()
    assert {m.instance_id for m in one.provider.launch(parameters)} == {i.id for i in cloud.launched()}
    assert len(cloud.launched()) == 3


def test_a_launch_whose_connection_is_refused_is_known_not_to_have_happened(rig, monkeypatch):
    one = rig()
    one.launch()  # so that the account is known
    parameters = one.prepare()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL_EC2", f"http://127.0.0.1:{closed.getsockname()[1]}")
        one.provider.aws.read_credentials_again()
        assert failure_of(one.provider.launch, parameters).fault == "throttled"


@pytest.mark.parametrize("as_error", [True, False])
def test_a_replay_after_termination_is_a_spent_token(cloud, rig, as_error):
    cloud.replay_of_terminated_fails = as_error
    one = rig()
    parameters = one.prepare()
    one.provider.terminate([machine.instance_id for machine in one.provider.launch(parameters)])
    assert failure_of(one.provider.launch, parameters).fault == "spent-token"


def test_a_group_that_is_not_visible_yet_is_waited_for(cloud, rig):
    cloud.group_delay_s = 60
    one = rig()
    assert failure_of(one.launch).fault == "throttled"
    cloud.advance(60)
    assert len(one.launch()) == 1


def test_what_somebody_deleted_is_made_again(cloud, rig):
    one = rig()
    one.prepare()
    assert rig().provider.clean_up() == []
    failure_of(one.launch)
    assert len(one.launch()) == 1


def test_renewed_credentials_are_read_without_a_restart(cloud, rig, tmp_path, monkeypatch):
    file = tmp_path / "credentials"
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
    one = rig(profile="work")
    assert failure_of(one.states).fault == "denied"
    file.write_text("[work]\naws_access_key_id=old\naws_secret_access_key=s\n")
    assert one.states() == {}
    cloud.expired_keys.add("old")
    assert "renew your AWS credentials" in failure_of(one.states).message
    file.write_text("[work]\naws_access_key_id=new\naws_secret_access_key=s\n")
    assert one.states() == {}


def test_a_listing_is_whole_or_fails(cloud, rig):
    one = rig()
    ids = [instance_id for _ in range(7) for instance_id in one.launch()]
    cloud.page_size, cloud.empty_first_page = 5, True
    assert set(one.states()) == set(ids)
    cloud.outage = True
    assert failure_of(one.states).fault == "unknown"


def test_machines_that_lost_their_tags_are_found_by_id(cloud, rig):
    cloud.terminated_lose_tags = True
    one = rig()
    ids = one.launch(250)
    one.states()
    one.provider.terminate(ids)
    assert one.states() == {}
    assert one.states(ids) == dict.fromkeys(ids, "terminated")


def test_a_reclaimed_machine_says_so(cloud, rig):
    one = rig()
    (instance_id,) = one.launch(market="spot")
    assert one.states() == {instance_id: "running"}
    cloud.reclaim(instance_id)
    (machine,) = one.provider.machines()
    assert machine.reclaimed
    assert machine.changed_at == pytest.approx(cloud.now(), abs=60)


def test_unsuitable_ids_do_not_keep_others_from_stopping(cloud, rig):
    one = rig()
    spot, good, gone = one.launch(market="spot"), one.launch(3), one.launch()
    one.provider.terminate(gone)
    one.provider.stop([*spot, *gone, "i-0123456789abcdef0", *good])
    assert {instance.id for instance in cloud.instances("stopped")} == set(good)


def test_starting_a_machine_that_is_still_stopping_is_for_later(cloud, rig):
    one = rig()
    ids = one.launch()
    one.states()
    cloud.stopping_s = 60
    one.provider.stop(ids)
    assert failure_of(one.provider.start, ids).fault == "throttled"


def test_a_protected_machine_is_reported_and_the_rest_end(cloud, rig):
    one = rig()
    protected, other = one.launch(2)
    cloud.fail(
        "TerminateInstances", "OperationNotPermitted", f"The instance '{protected}' may not be terminated."
    )
    assert "protection" in failure_of(one.provider.terminate, [protected, other]).message
    assert [instance.id for instance in cloud.instances()] == [protected]


def test_host_keys_are_read_from_the_console(cloud, rig):
    one = rig()
    (instance_id,) = one.launch()
    cloud.instance(instance_id).console = (
        "ssh-rsa AAAAnot+a+host+key\r\n<14>ec2: -----BEGIN SSH HOST KEY KEYS-----\r\n"
        "<14>ec2: ssh-ed25519 AAAAC3Nz/a= root@host\r\n<14>ec2: -----END SSH HOST KEY KEYS-----\r\n"
    )
    assert one.provider.console(instance_id).host_keys == ["ssh-ed25519 AAAAC3Nz/a="]
    assert one.provider.console("i-0123456789abcdef0").text == ""
