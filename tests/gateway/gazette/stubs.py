"""Gazette's services through grpcio, the stock client."""

import urllib.parse

import grpc
from google.protobuf.message_factory import GetMessageClass

from newsreel.gateway.gazette.messages import consumer, enum_name, protocol

TIMEOUT_SECONDS = 120


def status(response):
    return enum_name(response, "status")


def labels(**values):
    return {"labels": [{"name": name, "value": value} for name, value in sorted(values.items())]}


def named(name):
    return {"include": labels(name=name)}


class Stub:
    """Each method of the service takes its request's fields, or else an iterator of requests."""

    service = None

    def __init__(self, url, token=None, secrets=None):
        target, options = urllib.parse.urlsplit(url).netloc, [("grpc.enable_http_proxy", 0)]
        # Otherwise stubs share one connection.
        options.append(("grpc.use_local_subchannel_pool", 1))
        if url.startswith("https:"):
            trust = grpc.ssl_channel_credentials(secrets.ca_file.read_bytes())
            self.channel = grpc.secure_channel(target, trust, options)
        else:
            self.channel = grpc.insecure_channel(target, options)
        self.token = token

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.channel.close()

    def __getattr__(self, name):
        method = self.service.methods_by_name[name]
        request = GetMessageClass(method.input_type)
        sides = (method.client_streaming, method.server_streaming)
        kind = "_".join("stream" if streams else "unary" for streams in sides)
        rpc = getattr(self.channel, kind)(
            f"/{self.service.full_name}/{name}",
            lambda message: message if isinstance(message, bytes) else message.SerializeToString(),
            GetMessageClass(method.output_type).FromString,
        )

        def call(raw=None, /, **fields):
            metadata = [("authorization", f"Bearer {self.token}")] if self.token else []
            sent = request(**fields) if raw is None else raw
            return rpc(sent, metadata=metadata, timeout=TIMEOUT_SECONDS)

        return call


class JournalStub(Stub):
    service = protocol.DESCRIPTOR.services_by_name["Journal"]

    def append(self, journal, *contents, **options):
        first = protocol.AppendRequest(journal=journal, **options)
        rest = [protocol.AppendRequest(content=content) for content in (*contents, b"")]
        return self.Append(iter([first, *rest]))

    def upsert(self, spec, revision=0):
        return self.Apply(changes=[{"upsert": spec, "expect_mod_revision": revision}])

    def listed(self, name):
        [frame] = self.List(selector=named(name))
        return frame.journals[0] if frame.journals else None

    def content(self, journal, **options):
        return b"".join(frame.content for frame in self.Read(journal=journal, **options))


class ShardStub(Stub):
    service = consumer.DESCRIPTOR.services_by_name["Shard"]
