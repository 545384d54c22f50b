"""Journal specs to and from Gazette's messages, which cannot say all that ours do."""

import re
from typing import Any

from msgspec.structs import asdict

from newsreel.gateway.gazette.messages import Message, enum_name, protocol
from newsreel.gateway.gazette.values import labels_from, labels_message
from newsreel.model.errors import InvalidInputError, InvalidSpecError
from newsreel.model.labels import TABLE, values_of
from newsreel.model.spec import DEFAULT_REPLICATION, Flags, FragmentSpec, JournalSpec
from newsreel.model.values import Journal
from newsreel.store.bookkeeping import why_kept
from newsreel.store.urls import normalise

# `gazctl journals prune` takes a retention of 0 to mean that every file goes.
FOREVER_SECONDS = 876_000 * 3600

_FLAGS: dict[int, Flags] = {0: Flags.O_RDWR, 1: Flags.O_RDONLY, 2: Flags.O_WRONLY, 4: Flags.O_RDWR}
_GAZETTE_STORE = re.compile(r"((s3|gs|azure|azure-ad)://[\w.-]+|file://)/([\w./=+-]*/)?(\?\S*)?")


def spec_message(journal: Journal) -> Message:
    spec, fragment = journal.spec, journal.spec.fragment
    retention = 0 if why_kept(spec.name) else fragment.retention
    message = protocol.JournalSpec(
        name=spec.name,
        replication=spec.replication or DEFAULT_REPLICATION,
        labels=labels_message(spec.labels),
        fragment={
            "length": fragment.length,
            "compression_codec": fragment.compression_codec.value,
            "stores": _shown_stores(fragment.stores),
            "refresh_interval": duration(fragment.refresh_interval),
            "retention": duration(retention or FOREVER_SECONDS),
            "flush_interval": duration(fragment.flush_interval),
            "path_postfix_template": fragment.path_postfix_template,
        },
        flags=next(number for number, flags in _FLAGS.items() if flags == spec.flags),
        max_append_rate=spec.max_append_rate,
    )
    if journal.suspended:
        # At the level FULL, clients would take it for empty and not read it.
        message.suspend.level, message.suspend.offset = "PARTIAL", journal.suspended_offset
    return message


def spec_from(message: Message, current: Journal | None) -> JournalSpec:
    """What the message lacks, or has just as a listing showed it, stays as it is in `current`."""
    try:
        fields, fragment = _fields(message)
        if current is not None:
            shown, shown_fragment = _fields(spec_message(current))
            fields = asdict(current.spec) | changed(shown, fields)
            fragment = asdict(current.spec.fragment) | changed(shown_fragment, fragment)
            if current.table and current.table.name in values_of(fields["labels"], TABLE):
                # Its table decides, and may have been altered since the listing.
                fields["schema"] = None
        fields["fragment"] = FragmentSpec(**fragment)
        return JournalSpec(**fields)
    except InvalidInputError as error:
        raise InvalidSpecError(f"journal {message.name[:512]!r}: {error}") from None


def changed(shown: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if value != shown[name]}


def duration(seconds: float) -> dict[str, int]:
    whole, nanos = divmod(round(min(seconds, FOREVER_SECONDS) * 10**9), 10**9)
    return {"seconds": whole, "nanos": nanos}


def seconds_in(message: Message) -> float:
    return float(message.seconds + message.nanos / 10**9)


def _fields(message: Message) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of a JournalSpec, and of its FragmentSpec. As in our files, 0 means the default."""
    if message.flags not in _FLAGS:
        raise InvalidInputError(f"flags: {message.flags} is not one of 0, 1, 2 and 4.")
    fields = {
        "name": message.name,
        "replication": message.replication or None,
        "labels": labels_from(message.labels),
        "flags": _FLAGS[message.flags],
        "max_append_rate": message.max_append_rate,
    }
    given, default = message.fragment, FragmentSpec()
    codec = given.compression_codec and enum_name(given, "compression_codec")
    retention = seconds_in(given.retention)
    return fields, {
        "length": given.length or default.length,
        "compression_codec": codec or default.compression_codec,
        "stores": tuple(given.stores),
        "refresh_interval": seconds_in(given.refresh_interval) or default.refresh_interval,
        "flush_interval": seconds_in(given.flush_interval) or default.flush_interval,
        "retention": retention if 0 < retention < FOREVER_SECONDS else 0.0,
        "path_postfix_template": given.path_postfix_template,
    }


def _shown_stores(urls: tuple[str, ...]) -> list[str]:
    """Gazette's clients refuse a whole listing for one URL that is not in its forms."""
    tidy = (url if _GAZETTE_STORE.fullmatch(url) else normalise(url) for url in urls)
    return [url for url in tidy if not url.startswith("hdfs:")]
