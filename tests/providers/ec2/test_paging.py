import itertools

import pytest

from tidemill.providers.base import ProviderError
from tidemill.providers.ec2.aws.session import MAX_PAGES, Aws
from tidemill.providers.ec2.settings import site_in


def answering(monkeypatch, pages):
    """Returns an account that answers with these pages, and the requests that it gets."""
    aws, pages, requests = Aws(site_in("us-east-1")), iter(pages), []
    monkeypatch.setattr(aws, "_call_once", lambda _, request: requests.append(dict(request)) or next(pages))
    return aws, requests


def test_an_empty_page_is_not_the_last_and_an_empty_token_is(monkeypatch):
    pages = [{"Subnets": [1], "NextToken": "a"}, {"NextToken": "b"}, {"Subnets": [2, 3], "NextToken": ""}]
    aws, requests = answering(monkeypatch, pages)
    assert list(aws.pages("DescribeSubnets", MaxResults=5)) == [1, 2, 3]
    assert [(each["MaxResults"], each.get("NextToken")) for each in requests] == [
        (5, None),
        (5, "a"),
        (5, "b"),
    ]


def test_another_service_has_its_own_kind_of_token(monkeypatch):
    aws, requests = answering(monkeypatch, [{"MountTargets": [1], "NextMarker": "a"}, {"MountTargets": [2]}])
    assert list(aws.pages("efs:DescribeMountTargets")) == [1, 2]
    assert requests == [{}, {"Marker": "a"}]


@pytest.mark.parametrize("next_token", [str, lambda _: "the same"])
def test_a_listing_that_never_ends_is_no_news(monkeypatch, next_token):
    aws, requests = answering(monkeypatch, ({"NextToken": next_token(n)} for n in itertools.count()))
    with pytest.raises(ProviderError, match="did not end") as raised:
        list(aws.pages("DescribeInstances"))
    assert raised.value.failure.fault == "unknown"
    assert len(requests) <= MAX_PAGES + 1
