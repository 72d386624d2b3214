"""A small blocking client for the HTTP API, which shares no code with the server."""

import json
from base64 import b64encode
from http.client import HTTPConnection, HTTPSConnection
from typing import Any, NamedTuple
from urllib.parse import quote

from tests.processes.harness import TIMEOUT_S

EVERYTHING = {"configure": ".*", "write": ".*", "read": ".*"}


class Reply(NamedTuple):
    status: int
    headers: Any
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def reason(self):
        return self.json["reason"]


def path(*parts):
    return "/".join(quote(part, safe="") for part in parts)


class Api:
    """Routes are under /api/ unless they start with a slash. `user=None` sends no login."""

    def __init__(self, node, user="guest", password="guest", tls=None):
        self.node, self._tls = node, tls
        login = b64encode(f"{user}:{password}".encode()).decode()
        self.headers = {"Authorization": f"Basic {login}"} if user else {}

    def request(self, method, route, body=None, headers=None):
        address = "127.0.0.1", self.node.http_port
        if self._tls:
            connection = HTTPSConnection(*address, timeout=TIMEOUT_S, context=self._tls)
        else:
            connection = HTTPConnection(*address, timeout=TIMEOUT_S)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        try:
            url = route if route.startswith("/") else f"/api/{route}"
            connection.request(method, url, data, self.headers | (headers or {}))
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())
        finally:
            connection.close()

    def status(self, method, route, body=None, headers=None):
        return self.request(method, route, body, headers).status

    def do(self, method, route, body=None):
        """The JSON, if any, from a request that must succeed."""
        reply = self.request(method, route, body)
        assert reply.status < 300, reply
        return reply.json if reply.body else None

    def get(self, route):
        return self.do("GET", route)

    def add_user(self, name, tags, vhost=None, permission=EVERYTHING):
        """Returns a client that logs in as the new user."""
        self.do("PUT", path("users", name), {"password": "secret", "tags": tags})
        if vhost:
            self.do("PUT", path("permissions", vhost, name), permission)
        return Api(self.node, name, "secret")

    def publish(self, vhost, key, payload, exchange="amq.default", **fields):
        message = {"routing_key": key, "payload": payload, "payload_encoding": "string"}
        route = path("exchanges", vhost, exchange, "publish")
        return self.request("POST", route, message | {"properties": {}} | fields)

    def take(self, vhost, queue, ackmode="ack_requeue_false", **fields):
        wanted = {"count": 10, "ackmode": ackmode, "encoding": "auto"} | fields
        return self.do("POST", path("queues", vhost, queue, "get"), wanted)
