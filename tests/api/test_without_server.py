"""The pieces that need no server."""

import csv
import hashlib
import io
import shutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.servers import make_certificate
from tidemill.api import limits
from tidemill.api.access import MAX_SECRETS, Authenticator, ExpiringSecrets, Identity
from tidemill.api.endpoint import check_endpoint
from tidemill.api.job_options import request_from_options
from tidemill.api.logs import MAX_LOG_BYTES
from tidemill.api.replies import csv_lines
from tidemill.api.tokens import TokenFile
from tidemill.api.uploads import BatchUpload
from tidemill.files.blobs import BlobStore
from tidemill.model.errors import ConflictError, ForbiddenError, InputError, NotFoundError, StoreError
from tidemill.schema import wire


def test_a_token_is_stored_only_as_a_hash_in_a_private_file(tmp_path):
    tokens = TokenFile(tmp_path)
    secret = tokens.create("ada", "user")
    assert secret[3:] not in tokens.path.read_text()
    assert stat.S_IMODE(tokens.path.stat().st_mode) == 0o600
    assert Authenticator(TokenFile(tmp_path)).by_token(secret).user == "ada"


def test_the_first_token_format_is_still_read(tmp_path):
    shutil.copy(Path(__file__).with_name("tokens-v1.json"), tmp_path / "tokens.json")
    identity = Authenticator(TokenFile(tmp_path)).by_token("tm_example")
    assert (identity.user, identity.role) == ("ada", "viewer")


@pytest.mark.parametrize(("content", "message"), [("{", "Restore it"), ('{"version": 2}', "newer Tidemill")])
def test_an_unreadable_token_file_is_never_overwritten(tmp_path, content, message):
    (tmp_path / "tokens.json").write_text(content)
    with pytest.raises(StoreError, match=message):
        TokenFile(tmp_path).create("ada", "user")
    assert (tmp_path / "tokens.json").read_text() == content


def test_token_names_are_plain_and_unique(tmp_path):
    tokens = TokenFile(tmp_path)
    tokens.create("ada", "user")
    for name, error in [("ada", ConflictError), ("", InputError), ("a:b", InputError), ("bo\n", InputError)]:
        with pytest.raises(error):
            tokens.create(name, "user")
    with pytest.raises(NotFoundError):
        tokens.revoke("bo")


def test_tokens_made_at_the_same_time_are_all_kept(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: TokenFile(tmp_path).create(f"user{number}", "user"), range(12)))
    assert len(TokenFile(tmp_path).views()) == 12


def test_passes_expire_and_one_user_cannot_push_out_anothers():
    now = [0.0]
    passes = ExpiringSecrets(60, lambda: now[0])
    adas = passes.issue(Identity("ada", "user"))
    bos = [passes.issue(Identity("bo", "user")) for _ in range(MAX_SECRETS + 1)]
    assert [bool(passes.find(secret)) for secret in (adas, bos[0], bos[1])] == [True, False, True]
    now[0] = 61
    assert passes.find(adas) is None


def test_a_rate_limit_allows_a_burst_and_then_the_rate_for_each_client():
    now = [0.0]
    limit = limits.RateLimit(2, lambda: now[0])
    assert sum(limit.allows("ada") for _ in range(1000)) == 2 * limits.BURST_S
    assert limit.allows("bo")
    now[0] = 3
    assert sum(limit.allows("ada") for _ in range(1000)) == 6


@pytest.mark.parametrize("host", ["localhost:80", "127.0.0.1:1", "[::1]:1", "LAB.example", "a.gpu.example"])
def test_own_names_and_literal_addresses_are_known_hosts(tmp_path, host):
    assert (
        Authenticator(TokenFile(tmp_path), ["lab.example", "*.gpu.example"]).check_host({"host": host})
        is None
    )


@pytest.mark.parametrize(
    "host", ["", "other.example", "localhost.other.example", "127.0.0.1.example", "[::1"]
)
def test_other_hosts_are_refused(tmp_path, host):
    with pytest.raises(ForbiddenError, match="--allow-host"):
        Authenticator(TokenFile(tmp_path), ["lab.example"]).check_host({"host": host})


def endpoint(listen, cert=None, key=None, insecure=False):
    return check_endpoint(listen, cert, key, insecure=insecure, allowed_names=())


def test_listening_beyond_loopback_needs_tls_or_the_flag(tmp_path):
    with pytest.raises(InputError, match="--insecure"):
        endpoint("0.0.0.0:8750")
    assert endpoint("0.0.0.0:8750", insecure=True).url(8750) == "http://127.0.0.1:8750"
    assert endpoint("0.0.0.0:8750", make_certificate(tmp_path)).url(8750) == "https://lab.example:8750"
    assert endpoint("[::1]:8750").url(8750) == "http://[::1]:8750"


@pytest.mark.parametrize("listen", ["", "8750", ":8750", "localhost", "localhost:http", "localhost:70000"])
def test_a_malformed_address_is_explained(listen):
    with pytest.raises(InputError, match="HOST:PORT"):
        endpoint(listen)


def test_a_file_that_is_no_certificate_is_explained():
    with pytest.raises(InputError, match="PEM"):
        endpoint("127.0.0.1:0", Path(__file__))


def test_csv_cells_never_start_a_formula_and_numbers_stay_numbers():
    texts = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1", "  =1"]
    (row,) = csv.reader(io.StringIO(csv_lines([[*texts, "a,b", -1]]).decode(), newline=""))
    assert row == [*("'" + text for text in texts), "a,b", "-1"]


@pytest.mark.parametrize("piece_bytes", [1, 7, 67, 10_000])
def test_a_batch_may_be_cut_anywhere(tmp_path, piece_bytes):
    contents = [b"", b"one\n", b"\n" * 200, b"last"]
    batch = b"".join(wire.blob_header(hashlib.sha256(one).hexdigest(), len(one)) + one for one in contents)
    upload = BatchUpload(BlobStore(tmp_path))
    for start in range(0, len(batch), piece_bytes):
        upload.feed(batch[start : start + piece_bytes])
    upload.finish()
    assert sorted(path.read_bytes() for path in tmp_path.iterdir()) == sorted(contents)


@pytest.mark.parametrize(
    "options",
    [
        {"env": ["HOME"]},
        {"env": "HOME"},
        {"ENV": ["HOME"]},
        {"secret": ["HOME"]},
        {"secrets": ["HOME"]},
        {"each": __file__},
        {"setup": "true", "setup-key": [__file__]},
        {"workdir": "."},
        {"in_place": True},
    ],
)
def test_a_plain_job_never_reads_the_servers_environment_or_files(options):
    with pytest.raises(InputError, match=r"give an? |only the tidemill command|no option"):
        request_from_options({"command": ["true"], **options})


def test_a_plain_job_takes_options_by_name():
    body = {
        "command": "echo {x}",
        "memory": "2GiB",
        "max-parallel": 1,
        "each": [{"x": 1}],
        "secret": {"K": "v"},
    }
    request = request_from_options(body)
    assert (request.spec.shell, request.spec.need.memory_bytes, request.spec.workdir) == (True, 2 << 30, "")
    assert (request.rows, request.spec.secrets, request.secret_values) == ((("1",),), ("K",), {"K": "v"})
    with pytest.raises(InputError, match="Did you mean 'retries'"):
        request_from_options({"command": ["true"], "retrys": 1})


def test_the_background_log_is_bounded_and_keeps_stray_output(tmp_path):
    script = (
        "import logging, os, pathlib; from tidemill.api.logs import start_logging;"
        "start_logging(pathlib.Path('log'));"
        "[logging.getLogger('tidemill').info('x' * 2**20) for _ in range(20)]; os.write(2, b'stray')"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 2 * MAX_LOG_BYTES
    assert (tmp_path / "log").read_text().endswith("x\nstray")
