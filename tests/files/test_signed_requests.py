import contextlib

from tidemill.files.http_client import HttpError
from tidemill.files.signed_requests import SignedRequests
from tidemill.protocol.signing import ObjectRequest


def test_a_refused_address_is_renewed_until_its_signature_differs(monkeypatch):
    """A signature holds the time in whole seconds."""
    now_s = [0.0]

    def exchange(_, address):
        if address == "signed at 0":
            raise HttpError("Request has expired", status=403)
        return address

    requests = SignedRequests(lambda _: [f"signed at {int(sum(now_s))}"], {}, 10.0)
    monkeypatch.setattr(requests._stopped, "wait", now_s.append)
    with contextlib.closing(requests):
        assert requests.perform(ObjectRequest("GET", "s3://lab/key"), "", exchange) == "signed at 1"
