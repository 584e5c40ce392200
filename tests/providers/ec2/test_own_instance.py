import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support import eventually
from tidemill.model.errors import InputError
from tidemill.providers.ec2.instances.own_instance import (
    check_can_terminate_own_instance,
    terminate_own_instance,
)


@pytest.fixture
def host_id(rig, monkeypatch):
    """An instance whose metadata service, which demands a token, answers on loopback."""
    (instance_id,) = rig().launch()
    answers = {
        "/latest/meta-data/instance-id": instance_id,
        "/latest/meta-data/placement/region": "us-east-1",
    }

    class Metadata(BaseHTTPRequestHandler):
        def answer(self, status, text):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

        def do_PUT(self):
            self.answer(200, "ticket")

        def do_GET(self):
            self.answer(
                200 if self.headers["X-aws-ec2-metadata-token"] == "ticket" else 401, answers[self.path]
            )

    with HTTPServer(("127.0.0.1", 0), Metadata) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
        yield instance_id
        server.shutdown()


def test_the_check_ends_nothing_and_the_call_ends_the_host(cloud, host_id):
    assert check_can_terminate_own_instance().instance_id == host_id
    assert cloud.instances()
    cloud.fail("TerminateInstances", "RequestLimitExceeded")
    terminate_own_instance()
    assert not cloud.instances()


def test_the_check_names_a_missing_permission(cloud, host_id):
    cloud.fail("TerminateInstances", "UnauthorizedOperation")
    with pytest.raises(InputError, match="Allow ec2:TerminateInstances"):
        check_can_terminate_own_instance()


def test_off_ec2_the_check_says_so(monkeypatch):
    with pytest.raises(InputError, match="AWS_EC2_METADATA_DISABLED"):
        check_can_terminate_own_instance()
    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
    with pytest.raises(InputError, match="does not seem to be an EC2 instance"):
        check_can_terminate_own_instance()


def test_a_server_ends_its_host_once_the_work_is_done(cloud, host_id, home):
    server = home.start("serve", "--until-idle", "--terminate-host")
    eventually((home.path / "controller.sock").exists, "the server's socket")
    assert home.cli("run", "--", "echo", "done").stdout == "done\n"
    assert server.wait(timeout=60) == 0
    assert not cloud.instances()
