"""The client for S3, against MinIO."""

import datetime
import random
import urllib.error
import urllib.request
from urllib.parse import parse_qs, urlsplit

import botocore.session
import pytest
from botocore.config import Config

from tidemill.aws import s3_listing
from tidemill.aws.s3 import S3
from tidemill.aws.s3_errors import S3Error
from tidemill.aws.signing import BucketEndpoint, Keys, signed_url
from tidemill.common.s3_address import S3Address
from tidemill.model.errors import InputError, UnavailableError

ODD_KEYS = ["a b/c+d.txt", "résumé/日本語", "100%25 sure?#&=", "~tilde/*'()!", "back\\slash"]


@pytest.mark.parametrize(
    "text", ["bucket/key", "s3://", "s3:///key", "s3://a b/k", "s3://bucket/a/../b", "s3://bucket/a\nb"]
)
def test_a_bad_address_is_refused(text):
    with pytest.raises(ValueError, match=r"s3://|bucket"):
        S3Address.parse(text)


def test_a_prefix_contains_whole_names_only():
    data = S3Address.parse("s3://lab/data")
    assert data.contains(data) and data.contains(data.child("x/y")) and S3Address("lab").contains(data)
    assert not data.contains(S3Address("lab", "data-private/x"))
    assert not data.contains(S3Address("lab2", "data/x"))


@pytest.mark.parametrize("key", ODD_KEYS)
def test_signatures_are_those_of_botocore(key):
    keys = Keys("AKID", "secret", "to/ken+=")
    config = Config(signature_version="s3v4")
    client = botocore.session.Session().create_client(
        "s3", "eu-west-1", None, True, None, "https://store.test:8443", *keys, config=config
    )
    parameters = {"Bucket": "lab", "Key": key, "VersionId": "a/b+", "IfMatch": '"tag"'}
    theirs = urlsplit(client.generate_presigned_url("get_object", parameters, 900))
    now = datetime.datetime.strptime(parse_qs(theirs.query)["X-Amz-Date"][0], "%Y%m%dT%H%M%S%z").timestamp()
    endpoint = BucketEndpoint("https", "store.test:8443", "/lab/", "eu-west-1")
    ours = urlsplit(
        signed_url(endpoint, keys, "GET", key, {"versionId": "a/b+"}, {"If-Match": '"tag"'}, 900, now)
    )
    assert (ours[:3], parse_qs(ours.query)) == (theirs[:3], parse_qs(theirs.query))


def test_odd_keys_are_listed_and_read_by_signed_addresses(s3):
    store = S3()
    for key in ODD_KEYS:
        s3.put(f"data/{key}", key)
    listed = list(store.list(S3Address(s3.bucket, "data/")))
    assert [each.key for each in listed] == sorted(f"data/{key}" for key in ODD_KEYS)
    for each in listed:
        address = S3Address(s3.bucket, each.key)
        assert store.look_up(address) == each
        assert b"data/" + urllib.request.urlopen(store.sign("GET", address)).read() == each.key.encode()
    assert len(list(store.pages(S3Address(s3.bucket), MaxKeys=2))) == 3
    assert store.look_up(S3Address(s3.bucket, "nothing")) is None
    s3.put("empty")
    assert store.look_up(S3Address(s3.bucket, "empty")).size == 0


def test_a_version_is_read_after_it_is_replaced(s3):
    s3.keep_versions()
    store, address = S3(), S3Address(s3.bucket, "key")
    s3.put("key", "old")
    version = store.look_up(address).version
    s3.put("key", "newer")
    assert urllib.request.urlopen(store.sign("GET", address, {"versionId": version})).read() == b"old"


def test_failures_name_their_cause(s3, monkeypatch):
    def refusal(bucket=s3.bucket):
        with pytest.raises(S3Error) as caught:
            list(S3().list(S3Address(bucket, "data/")))
        return caught.value.as_refusal()

    assert "no such bucket" in str(refusal("missing-bucket"))
    elsewhere = {"Effect": "Allow", "Action": "s3:*", "Resource": "arn:aws:s3:::another"}
    for name, value in s3.user({"Version": "2012-10-17", "Statement": [elsewhere]}).items():
        monkeypatch.setenv(name, value)
    assert isinstance(denied := refusal(), InputError) and "iam-policy" in str(denied)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
        monkeypatch.delenv(name)
    assert "Unable to locate credentials" in str(refusal())
    proxy = s3.proxy()
    proxy.is_down = True
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", proxy.url)
    monkeypatch.setattr("botocore.endpoint.time.sleep", lambda _: None)
    assert isinstance(refusal(), UnavailableError)


def test_existing_keys_are_found_among_many_others(s3, monkeypatch):
    present = [f"{folder}/{n}" for folder in ("a", "a.b", "é", "z z") for n in range(12)] + ["a/1x", "m"]
    for key in present:
        s3.put(key, "x")
    monkeypatch.setattr(s3_listing, "MAX_PAGE_KEYS", 3)
    store, chance = S3(), random.Random(1)
    for count in (1, 1, 2, 3, 5, 8, 30):
        keys = chance.sample([*present, *(f"{key}0" for key in present), "0", "a/", "日本"], count)
        assert s3_listing.existing_objects(store, s3.bucket, keys) == {
            key: 1 for key in keys if key in present
        }
    assert s3_listing.existing_objects(store, s3.bucket, ["a/1", "a/19", "a/1x"]) == {"a/1": 1, "a/1x": 1}
