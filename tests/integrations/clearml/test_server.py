"""Finding the server's credentials, and talking to it."""

import time

import pytest

from tests.integrations.clearml.stand_in import ACCESS_KEY, SECRET_KEY
from tidemill.integrations.clearml.credentials import ClearmlAccess, check_extra_conf, find_access
from tidemill.integrations.clearml.server import ClearmlServer, CredentialsRefusedError, ServerError
from tidemill.model.errors import InputError

CONF = """
# as clearml-init writes it
api {
    api_server: http://127.0.0.1:8008/
    web_server: "http://127.0.0.1:8080"
    credentials {"access_key": "KEY", "secret_key": ${OWN_SECRET}}
}
api.verify_certificate = False
sdk { storage.cache.default_base_dir: "~/.clearml/cache" }
"""


@pytest.fixture
def user_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("OWN_SECRET", "s3cr3t")
    return tmp_path


@pytest.fixture
def server(clearml):
    return ClearmlServer(ClearmlAccess(clearml.url, access_key=ACCESS_KEY, secret_key=SECRET_KEY))


@pytest.mark.parametrize("name", ["clearml.conf", "trains.conf"])
def test_the_file_is_read(user_home, name):
    (user_home / name).write_text(CONF)
    assert find_access() == ClearmlAccess(
        "http://127.0.0.1:8008", "http://127.0.0.1:8080", "", False, "KEY", "s3cr3t"
    )
    assert "s3cr3t" not in repr(find_access())


@pytest.mark.parametrize("brand", ["CLEARML", "TRAINS"])
def test_the_environment_beats_the_file(user_home, monkeypatch, brand):
    (user_home / "other.conf").write_text(CONF)
    variables = {"CONFIG_FILE": "~/other.conf", "API_HOST": "http://127.0.0.1:1", "API_SECRET_KEY": "newer"}
    for name, value in {**variables, "API_HOST_VERIFY_CERT": "1"}.items():
        monkeypatch.setenv(f"{brand}_{name}", value)
    assert find_access() == ClearmlAccess(
        "http://127.0.0.1:1", "http://127.0.0.1:8080", "", True, "KEY", "newer"
    )


@pytest.mark.parametrize(
    ("conf", "message"),
    [
        ("", "No ClearML server is named"),
        ("api = 3", "No ClearML server is named"),
        ('api.host = "http://127.0.0.1:1"', "no ClearML credentials"),
        ('api.host = "127.0.0.1:1"', "must look like"),
        ('api.host = "http://me:s3cr3t@127.0.0.1"', "must look like"),
        ('api {\n secret_key: "s3cr3t', "not valid HOCON"),
        ("api.host = ${NOT_SET}", "not valid HOCON"),
        (CONF + "api.verify_certificate = /no/such.pem", "no /no/such.pem"),
    ],
)
def test_a_mistake_is_named_and_no_secret_is_shown(user_home, conf, message):
    (user_home / "clearml.conf").write_text(conf)
    with pytest.raises(InputError, match=message) as caught:
        find_access()
    assert "s3cr3t" not in str(caught.value)


def test_the_extra_conf_is_checked_but_may_use_the_workers_variables_and_files():
    check_extra_conf("agent.git_host = ${ON_THE_WORKER}")
    check_extra_conf('include required("/on/the/worker.conf")')
    with pytest.raises(InputError, match="extra_clearml_conf"):
        check_extra_conf("agent {")


def test_queues_are_found_by_their_exact_names(server, clearml):
    (task,) = clearml.enqueue("a.b (gpu)")
    clearml.enqueue("axb (gpu)")
    clearml.enqueue("paused")
    clearml.queue("paused")["tags"] = ["force_workers:off"]
    found = server.queues(["a.b (gpu)", "paused", "missing"])
    assert {name: queue.tasks for name, queue in found.items()} == {"a.b (gpu)": (task["id"],), "paused": ()}


def test_a_token_is_kept_and_renewed_after_a_refusal(server, clearml):
    server.workers()
    server.workers()
    assert clearml.count("auth.login") == 1
    clearml.tokens.clear()
    assert server.workers() == {}
    assert clearml.count("auth.login") == 2


def test_a_given_token_beats_the_keys_and_renews_itself_before_it_expires(clearml, monkeypatch):
    server = ClearmlServer(
        ClearmlAccess(clearml.url, access_key="wrong", secret_key="wrong", token=clearml.issue_token())
    )
    server.workers()
    first, later = server.token, time.time() + 0.9 * clearml.token_life_s
    monkeypatch.setattr(time, "time", lambda: later)
    server.workers()
    assert server.token != first
    assert clearml.count("workers.get_all") == 2
    clearml.tokens.clear()
    with pytest.raises(CredentialsRefusedError):
        server.workers()


@pytest.mark.parametrize("outage", [302, 429, 500, 503, "hang-up", "garbage"])
def test_an_outage_is_never_an_empty_list(server, clearml, outage):
    server.workers()
    clearml.outage = outage
    with pytest.raises(ServerError, match=clearml.url):
        server.queues(["q"])
