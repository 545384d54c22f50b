"""Carries a call as JSON over HTTP, in the forms of Gazette's /v1/ routes."""

import json
from collections.abc import Hashable
from http import HTTPStatus
from typing import Any

from aiohttp import hdrs, web
from google.protobuf import json_format
from google.protobuf.message_factory import GetMessageClass

from newsreel.gateway.gazette.transport.calls import MAX_MESSAGE_BYTES, Service, converted
from newsreel.gateway.gazette.transport.over_grpc import code_for
from newsreel.gateway.http.replies import INERT, error_headers, receive_piece, status_of
from newsreel.model.errors import InvalidInputError, LimitExceededError, NewsreelError


async def serve_json(service: Service, name: str, request: web.BaseRequest) -> web.StreamResponse:
    """A stream is a line for each message, under the key "result" or, last, "error"."""
    call = _JsonCall(service.descriptor.methods_by_name[name], request)
    try:
        await service.methods[name](call)
    except NewsreelError as error:
        await call.fail(error)
    except ConnectionError:
        pass
    return call.response


class _JsonCall:
    def __init__(self, method: Any, request: web.BaseRequest) -> None:
        self.authorization = request.headers.get(hdrs.AUTHORIZATION)
        self.response = web.StreamResponse(headers=INERT)
        self.response.content_type = "application/json"
        self._method = method
        self._request = request

    async def receive(self) -> Any:
        body = bytearray()
        while piece := await receive_piece(self._request):
            body += piece
            if len(body) > MAX_MESSAGE_BYTES:
                raise LimitExceededError(
                    f"a request holds at most {MAX_MESSAGE_BYTES:,} bytes. Send a smaller one."
                )
        return await converted(len(body), _parse, body, GetMessageClass(self._method.input_type)())

    async def send(self, response: Any) -> None:
        size = response.ByteSize() - len(getattr(response, "content", b""))
        fields = await converted(size, _as_fields, response)
        await self._write({"result": fields} if self._method.server_streaming else fields)

    def is_news(self, fact: Hashable) -> bool:
        return True

    async def fail(self, error: NewsreelError) -> None:
        status, code = status_of(error), code_for(error).value
        if not self.response.prepared:
            self.response.set_status(status)
            self.response.headers.update(error_headers(error))
        fault = {"message": str(error), "details": []}
        if self._method.server_streaming:
            codes = {"grpcCode": code, "httpCode": status, "httpStatus": HTTPStatus(status).phrase}
            await self._write({"error": codes | fault})
        else:
            await self._write({"code": code} | fault)

    async def _write(self, value: object) -> None:
        await self.response.prepare(self._request)
        await self.response.write(json.dumps(value, separators=(",", ":")).encode() + b"\n")


def _parse(body: bytearray, message: Any) -> Any:
    try:
        fields = json.loads(body) if body.strip() else {}
        if not isinstance(fields, dict):
            raise ValueError("it is no object")
        return json_format.ParseDict(fields, message)
    except (ValueError, TypeError, RecursionError, json_format.Error) as error:
        cause = str(error).partition("\n")[0][:500]
        raise InvalidInputError(f"the body is not a {message.DESCRIPTOR.name}: {cause}") from None


def _as_fields(response: Any) -> dict[str, Any]:
    fields = json_format.MessageToDict(response, always_print_fields_with_no_presence=True)
    _add_nulls(response, fields)
    return fields


def _add_nulls(message: Any, fields: dict[str, Any]) -> None:
    """Gazette writes every key, with null for a message or bytes that are absent."""
    for field in message.DESCRIPTOR.fields:
        value = fields.setdefault(field.json_name, None)
        if field.type == field.TYPE_BYTES and not value:
            fields[field.json_name] = None
        elif field.message_type and isinstance(value, list):
            for pair in zip(getattr(message, field.name), value, strict=True):
                _add_nulls(*pair)
        elif isinstance(value, dict) and not field.message_type.GetOptions().map_entry:
            _add_nulls(getattr(message, field.name), value)
