"""Definitions that arrive as the file of a form, as `curl -F` and browsers send them."""

import json

import pytest

from broker.listeners.http.uploads import FORM_BYTES_MAX
from broker.protocol.documents import DEFINITIONS_BYTES_MAX
from tests.processes.api import Api

FORM = {"Content-Type": "multipart/form-data; boundary=--cut"}
FILE = b'name="file"; filename="definitions.json"\r\nContent-Type: application/octet-stream'


@pytest.fixture
def api(shared_cluster):
    return Api(shared_cluster.nodes[0])


def form(*parts):
    each = b"----cut\r\nContent-Disposition: form-data; %s\r\n\r\n%s\r\n"
    return b"".join(each % part for part in parts) + b"----cut--\r\n"


def test_the_file_of_a_form_is_imported_into_the_cluster_or_a_vhost(api):
    whole = json.dumps({"vhosts": [{"name": "uploads"}]}).encode()
    assert api.status("POST", "definitions", form((FILE, whole)), FORM) == 200

    queues = '{"queues":\r\n\r\n[{"name": "é ----cut", "durable": true}]}'.encode("utf-16")
    others = (b'name="other"; filename="file"', b"x"), (b'name="redirect"', b"")
    body = b"A preamble.\r\n" + form(*others, (b"name=file", queues), *others)
    quoted = {"Content-Type": 'Multipart/Form-Data; charset=utf-8; boundary="--cut"'}
    assert api.status("POST", "definitions/uploads", body, quoted) == 200
    assert [queue["name"] for queue in api.get("queues/uploads")] == ["é ----cut"]
    api.do("DELETE", "vhosts/uploads")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "malformed"),
        (b"{}", "malformed"),
        (form((FILE, b"{}"))[:-13], "cut short"),
        (form((FILE + b"x" * 5000, b"{}")), "malformed"),
        (form(), "no field named 'file'"),
        (form((b'name="files"', b"{}")), "no field named 'file'"),
        (form(*[(b'name="x"', b"")] * 16, (FILE, b"{}")), "first 16 fields"),
        (form((FILE, b"")), "an empty file"),
    ],
    ids=lambda value: value if isinstance(value, str) else len(value),
)
def test_a_bad_form_is_refused_with_its_cause(api, body, cause):
    reply = api.request("POST", "definitions", body, FORM)
    assert reply.status == 400 and cause in reply.reason


@pytest.mark.parametrize("rest", ["", "; boundary=", "; boundary=é", "; boundary=" + "b" * 71])
def test_a_form_needs_a_boundary(api, rest):
    headers = {"Content-Type": f"multipart/form-data{rest}"}
    assert "boundary" in api.request("POST", "definitions", form(), headers).reason


def test_a_file_has_the_limit_of_a_body(api):
    largest = b'{"queues": []}'.ljust(DEFINITIONS_BYTES_MAX)
    assert api.status("POST", "definitions", form((FILE, largest)), FORM) == 200
    assert api.status("POST", "definitions", form((FILE, largest + b" ")), FORM) == 413
    declared = {"Content-Length": str(DEFINITIONS_BYTES_MAX + FORM_BYTES_MAX + 1)}
    assert api.status("POST", "definitions", b"", FORM | declared) == 413


def test_only_an_administrator_uploads_and_not_from_another_sites_form(api):
    body = form((FILE, b"{}"))
    assert api.status("POST", "definitions", body, FORM | {"Origin": "http://other.test"}) == 403
    assert api.add_user("uploader", "monitoring").status("POST", "definitions", body, FORM) == 401
    api.do("DELETE", "users/uploader")
