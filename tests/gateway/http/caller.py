"""A plain HTTP client of tables, which holds every answer against the OpenAPI description."""

import contextlib
import decimal
import functools
import http.client
import json
import urllib.parse
from pathlib import Path
from typing import NamedTuple

from openapi_schema_validator import OAS31Validator, oas31_format_checker
from ruamel.yaml import YAML

from newsreel.gateway.http import tables

EVENTS = {"Accept": "text/event-stream"}


@functools.cache
def description():
    return YAML(typ="safe").load(Path(tables.__file__).with_name("openapi.yaml"))


def fits(schema, value):
    schema = {"$ref": f"#/components/schemas/{schema}"} if isinstance(schema, str) else schema
    whole = schema | {"components": description()["components"]}
    OAS31Validator(whole, format_checker=oas31_format_checker).validate(value)
    return value


def loads(text):
    return json.loads(text, parse_float=decimal.Decimal)


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return loads(self.body)


class Event(NamedTuple):
    name: str
    id: str | None
    data: object


class Caller:
    def __init__(self, url, table, headers=None):
        self.url, self.table, self.headers = url, table, headers or {}

    @contextlib.contextmanager
    def open(self, method, body=None, headers=None, **query):
        path = f"/~tables/{self.table}?{urllib.parse.urlencode(query, doseq=True)}"
        connection = http.client.HTTPConnection(urllib.parse.urlsplit(self.url).netloc, timeout=90)
        with contextlib.closing(connection):
            connection.request(method, path, body, self.headers | (headers or {}))
            with connection.getresponse() as response:
                yield response

    def call(self, method, body=None, headers=None, **query):
        with self.open(method, body, headers, **query) as response:
            answer = Answer(response.status, response.headers, response.read())
        if method in ("GET", "POST"):
            _check(method, answer)
        return answer

    def post(self, body, headers=None, **query):
        if not isinstance(body, bytes):
            body = (body if isinstance(body, str) else json.dumps(body)).encode()
        return self.call("POST", body, headers, **query)

    def add(self, rows, headers=None, **query):
        answer = self.post(rows, headers, **query)
        assert answer.status == 200, answer.body
        return answer.json["rows"]

    def get(self, headers=None, **query):
        return self.call("GET", None, headers, **query)

    def rows(self, **query):
        answer = self.get(**query)
        assert answer.status == 200, answer.body
        return [loads(line) for line in answer.body.splitlines()]

    def records(self, **query):
        return [fits("Record", one) for one in self.rows(metadata="true", **query)]

    @contextlib.contextmanager
    def events(self, last_id=None, **query):
        headers = EVENTS | ({"Last-Event-ID": last_id} if last_id else {})
        with self.open("GET", None, headers, **query) as response:
            assert response.status == 200, response.read()
            assert response.headers["Content-Type"] == "text/event-stream"
            yield _events(response)


def _events(response):
    fields = {}
    for line in response:
        if line != b"\n":
            name, _, fields[name] = line.decode().removesuffix("\n").partition(": ")
        elif "data" in fields:
            event = Event(fields.get("event", "message"), fields.get("id"), loads(fields["data"]))
            fits({"message": "Row", "error": "Error"}.get(event.name, "Place"), event.data)
            fits("Position", event.id or "0")
            fields = {}
            yield event


def _check(method, answer):
    responses = description()["paths"]["/~tables/{name}"][method.lower()]["responses"]
    described = responses[str(answer.status)]
    if "$ref" in described:
        described = description()["components"]["responses"][described["$ref"].rpartition("/")[2]]
    for name, header in described.get("headers", {}).items():
        if name in answer.headers:
            fits(header["schema"], answer.headers[name])
    if answer.status != 204:
        kind = answer.headers.get_content_type()
        value = answer.json if kind == "application/json" else answer.body.decode()
        fits(described["content"][kind]["schema"], value)
    if answer.status >= 400:
        assert answer.json["status"] == answer.status
