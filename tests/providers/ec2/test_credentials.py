"""Credentials as people have them, and the way to AWS from behind a proxy."""

import hashlib
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.testcloud.server import Server
from tidemill.config.tls import client_context
from tidemill.model.machines import Fault
from tidemill.providers.base import ProviderError
from tidemill.providers.ec2.aws.session import Aws
from tidemill.providers.ec2.resources.network import PublicAddress, look_up_address
from tidemill.providers.ec2.settings import EC2, Ec2Site

ROLE = "role_arn = arn:aws:iam::123456789012:role/work"
DEVICE = "arn:aws:iam::123456789012:mfa/ada"
WITH_MFA = f"{ROLE}\nsource_profile = keys\nmfa_serial = {DEVICE}"


@pytest.fixture
def profile(cloud, tmp_path, monkeypatch):
    """Writes a profile, and returns a function that makes a call with it, as a new process would."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))

    def write(text):
        keys = "aws_access_key_id = lasting\naws_secret_access_key = fake"
        (tmp_path / "config").write_text(f"[profile keys]\n{keys}\n[profile work]\n{text}\n")
        return lambda: Aws(Ec2Site("site", EC2, "us-east-1", "work")).call("DescribeRegions")

    return write


@pytest.fixture
def typed(monkeypatch):
    """The codes that someone at a terminal will type."""
    codes = []
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    monkeypatch.setattr("getpass.getpass", lambda prompt: codes.pop())
    return codes


def refusal(call):
    with pytest.raises(ProviderError) as raised:
        call()
    assert raised.value.failure.fault is Fault.DENIED
    return str(raised.value)


def test_a_session_of_aws_login_is_used(cloud, profile, tmp_path):
    session = "arn:aws:iam::123456789012:user/ada"
    key = ec.generate_private_key(ec.SECP256R1()).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.TraditionalOpenSSL,
        serialization.NoEncryption(),
    )
    access = {"accessKeyId": "fromlogin", "secretAccessKey": "s", "sessionToken": "t", "accountId": "1"}
    access["expiresAt"] = (datetime.now(timezone.utc) + timedelta(hours=1)).isoformat()
    call = profile(f"login_session = {session}")
    assert "aws login" in refusal(call)
    cache = tmp_path / ".aws/login/cache"
    cache.mkdir(parents=True, exist_ok=True)
    (cache / f"{hashlib.sha256(session.encode()).hexdigest()}.json").write_text(
        json.dumps({"accessToken": access, "refreshToken": "r", "clientId": "c", "dpopKey": key.decode()})
    )
    call()
    assert cloud.calls[-1].access_key == "fromlogin"


@pytest.mark.parametrize("text", [WITH_MFA, f"{ROLE}\nsource_profile = first\n[profile first]\n{WITH_MFA}"])
def test_a_code_typed_once_serves_the_controller_until_the_session_ends(
    cloud, profile, typed, tmp_path, text
):
    call = profile(text)
    with ThreadPoolExecutor() as controller:
        assert "Run `tidemill doctor` in a terminal" in refusal(controller.submit(call).result)
        typed.append("123456")
        call()
        controller.submit(call).result()
        assert cloud.calls_to("AssumeRole")[0].params["TokenCode"] == "123456"
        assert cloud.calls[-1].access_key != "lasting"
        for file in (tmp_path / ".aws/cli/cache").iterdir():
            session = json.loads(file.read_text())
            session["Credentials"]["Expiration"] = "2020-01-01T00:00:00Z"
            file.write_text(json.dumps(session))
        assert "needs a new code" in refusal(controller.submit(call).result)


def test_without_a_terminal_no_code_is_asked_for(profile):
    assert "mfa_serial" in refusal(profile(WITH_MFA))


@pytest.mark.parametrize("code", ["123456", "12"])
def test_a_wrong_code_is_not_blamed_on_the_policy_or_the_pool(cloud, profile, typed, code):
    cloud.fail("AssumeRole", "AccessDenied", "MultiFactorAuthentication failed", status=403)
    typed.append(code)
    assert refusal(profile(WITH_MFA)).endswith("any MFA code.")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("credential_process = /absent/vault", "No such file or directory: '/absent/vault'"),
        ("credential_process = echo hello", "credential_process printed no valid JSON"),
        (f"{ROLE}\nweb_identity_token_file = /absent/token", "/absent/token"),
    ],
)
def test_a_broken_source_of_credentials_is_named(profile, text, cause):
    assert cause in refusal(profile(text))


@pytest.fixture
def proxy(cloud, monkeypatch):
    """Answers every request as the address look-up would answer the proxy."""
    listener = socket.create_server(("127.0.0.1", 0))
    server = Server(lambda request: (200, {}, b"198.51.100.9\n"))
    server.listen(listener)
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{listener.getsockname()[1]}")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    yield server
    server.close()


def test_the_address_is_the_proxys_only_when_there_is_no_direct_way(cloud, proxy):
    assert look_up_address() == PublicAddress("203.0.113.7/32", through_proxy=False)
    cloud.my_address = None
    assert look_up_address() == PublicAddress("198.51.100.9/32", through_proxy=True)


def test_a_proxy_that_is_down_is_named(proxy):
    proxy.close()
    with pytest.raises(ProviderError, match="Check HTTPS_PROXY"):
        Aws(Ec2Site("site", EC2, "us-east-1")).call("DescribeRegions")


def test_a_python_without_certificates_still_trusts_the_usual_authorities(monkeypatch, tmp_path):
    for name in ("SSL_CERT_FILE", "SSL_CERT_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "absent"))
    assert "Amazon Root CA 1" in str(client_context().get_ca_certs())
