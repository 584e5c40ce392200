"""MinIO's server as the tests' S3, and the fixtures that give each test a bucket in it."""

import contextlib
import itertools
import json
import os
import secrets
import shutil
import socket
import subprocess
import urllib.request
from pathlib import Path

import pytest

from tests.support.needs import require
from tests.support.quick import skip_if_quick
from tests.support.tcp_proxy import TcpProxy
from tests.support.waiting import eventually

ACCESS_KEY, SECRET_KEY = "testing", "testing-secret"
REGION = "us-east-1"
_bucket_numbers = itertools.count(1)


def find_tool(name):
    """`minio`, `s5cmd` or `aws`, from where scripts/install-s3-tools puts them, or else from PATH."""
    folder = Path(os.environ.get("TIDEMILL_TEST_CACHE", "/var/cache/tidemill-tests")) / "s3/bin"
    return shutil.which(name, path=folder) or shutil.which(name)


class Minio:
    """`prefix` is a command that puts the server in another network namespace."""

    def __init__(self, folder, host="127.0.0.1", *, prefix=()):
        require(find_tool("minio"), "needs MinIO's server; scripts/install-s3-tools installs it")
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.host, self.port = host, listener.getsockname()[1]
        self.endpoint = f"http://{host}:{self.port}"
        self.folder, self._prefix = Path(folder), list(prefix)
        self.start()
        self.client = self.make_client(ACCESS_KEY, SECRET_KEY)

    def start(self):
        (self.folder / "data").mkdir(parents=True, exist_ok=True)
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.folder),
            "MINIO_ROOT_USER": ACCESS_KEY,
            "MINIO_ROOT_PASSWORD": SECRET_KEY,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_SCANNER_SPEED": "slowest",
            "MINIO_CI_CD": "1",  # or else it reserves a GiB of memory at its start
        }
        command = [find_tool("minio"), "server", "--quiet", "--address", f"{self.host}:{self.port}", "data"]
        with open(self.folder / "log", "a") as log:
            self.process = subprocess.Popen(
                [*self._prefix, *command], cwd=self.folder, env=environment, stdout=log, stderr=log
            )
        eventually(self._is_ready, lambda: f"MinIO, which says: {(self.folder / 'log').read_text()}")

    def _is_ready(self):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with contextlib.suppress(OSError), opener.open(f"{self.endpoint}/minio/health/cluster", timeout=5):
            return True
        return False

    def stop(self):
        self.process.kill()
        self.process.wait()

    def close(self):
        self.stop()
        shutil.rmtree(self.folder / "data", ignore_errors=True)

    def make_client(self, access_key, secret_key, service="s3"):
        import botocore.session
        from botocore.config import Config

        keys = {"aws_access_key_id": access_key, "aws_secret_access_key": secret_key}
        config = Config(signature_version="s3v4" if service == "s3" else "v4")
        session = botocore.session.Session()
        return session.create_client(service, REGION, endpoint_url=self.endpoint, config=config, **keys)

    @property
    def env(self):
        return {
            "AWS_ENDPOINT_URL_S3": self.endpoint,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        }


class Bucket:
    """A new, empty bucket. `client` is botocore's, for anything else."""

    def __init__(self, server):
        self.server, self.client = server, server.client
        self.bucket = f"bucket-{next(_bucket_numbers)}-{secrets.token_hex(3)}"
        self.client.create_bucket(Bucket=self.bucket)
        self.stack = contextlib.ExitStack()

    def url(self, key=""):
        return f"s3://{self.bucket}/{key}"

    def put(self, key, content=b""):
        body = content.encode() if isinstance(content, str) else content
        return self.client.put_object(Bucket=self.bucket, Key=key, Body=body)

    def get(self, key):
        return self.client.get_object(Bucket=self.bucket, Key=key)["Body"].read()

    def delete(self, key):
        self.client.delete_object(Bucket=self.bucket, Key=key)

    def keys(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=prefix)
        return [each["Key"] for page in pages for each in page.get("Contents", ())]

    def uploads(self):
        """The keys of the multipart uploads that are neither complete nor aborted."""
        uploads = self.client.list_multipart_uploads(Bucket=self.bucket).get("Uploads", ())
        return sorted(each["Key"] for each in uploads if self._has_upload(each))

    def _has_upload(self, upload):
        """MinIO lists those of all its buckets."""
        with contextlib.suppress(self.client.exceptions.ClientError):
            return self.client.list_parts(Bucket=self.bucket, Key=upload["Key"], UploadId=upload["UploadId"])

    def keep_versions(self):
        self.client.put_bucket_versioning(Bucket=self.bucket, VersioningConfiguration={"Status": "Enabled"})

    def user(self, policy):
        """The variables of temporary credentials that MinIO holds to this IAM policy."""
        sts = self.server.make_client(ACCESS_KEY, SECRET_KEY, "sts")
        role = {"RoleArn": "arn:aws:iam::123456789012:role/test", "RoleSessionName": "test"}
        keys = sts.assume_role(Policy=json.dumps(policy), **role)["Credentials"]
        return {
            "AWS_ACCESS_KEY_ID": keys["AccessKeyId"],
            "AWS_SECRET_ACCESS_KEY": keys["SecretAccessKey"],
            "AWS_SESSION_TOKEN": keys["SessionToken"],
        }

    def proxy(self, listener=None):
        """A TcpProxy before the server. Give its `url` as AWS_ENDPOINT_URL_S3."""
        proxy = TcpProxy((self.server.host, self.server.port), listener)
        return self.stack.enter_context(contextlib.closing(proxy))


@contextlib.contextmanager
def _bucket_in(server, monkeypatch):
    for name, value in server.env.items():
        monkeypatch.setenv(name, value)
    bucket = Bucket(server)
    with bucket.stack:
        yield bucket


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    skip_if_quick()
    with contextlib.closing(Minio(tmp_path_factory.mktemp("minio"))) as server:
        yield server


@pytest.fixture
def s3(minio, monkeypatch):
    """A Bucket on loopback. The environment points at its server."""
    with _bucket_in(minio, monkeypatch) as bucket:
        yield bucket


@pytest.fixture
def booting_s3(booting_cloud, tmp_path_factory, monkeypatch):
    """A Bucket on the router of `booting_cloud`, which both the laptop and the machines reach."""
    from tests.testcloud.machines.network import GATEWAY

    server = Minio(tmp_path_factory.mktemp("minio"), GATEWAY, prefix=booting_cloud.router_prefix)
    with contextlib.closing(server), _bucket_in(server, monkeypatch) as bucket:
        yield bucket
