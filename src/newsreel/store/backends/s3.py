"""S3 and the servers that speak its protocol.

obstore moves the data. botocore is large, and is loaded only for what obstore lacks: profiles
in ~/.aws, the time at which a role's session ends, and canned ACLs.
"""

import bisect
import contextlib
import functools
import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import obstore
from obstore.store import S3Store

from newsreel.model.errors import StoreError
from newsreel.store.address import Address
from newsreel.store.backends import remote
from newsreel.store.backends.bucket import PART_BYTES, BucketStore, is_on, setting, signature_life
from newsreel.store.base import SignedUrl, Store, in_blocks

_CONFIG_KEYS = {"sse": "server_side_encryption", "ssekmskeyid": "sse_kms_key_id"}
_BOTOCORE_KEYS = {
    "acl": "ACL",
    "sse": "ServerSideEncryption",
    "ssekmskeyid": "SSEKMSKeyId",
}
# botocore renews credentials at least 5 minutes early, and so does obstore: it asks each minute.
_CREDENTIAL_LIFE = timedelta(minutes=6)


def open_s3(address: Address) -> Store:
    return _StoreWithAcl(address) if "acl" in address.options else _Store(address)


class _Store(BucketStore):
    def __init__(self, address: Address) -> None:
        storage_class = address.options.get("storageclass")
        attributes = {"Storage-Class": storage_class} if storage_class else {}
        super().__init__(address.url, address.folder, attributes)
        self._address = address
        self._anonymous = is_on("AWS_SKIP_SIGNATURE")
        fixed_keys = setting("AWS_ACCESS_KEY_ID") and not setting("AWS_CREDENTIAL_EXPIRATION")
        self._needs_botocore = "profile" in address.options or not (fixed_keys or self._anonymous)
        self._found: Any = None
        self._signer = functools.lru_cache(1)(self._new_signer)

    def sign(self, paths: Sequence[str], seconds: float) -> Sequence[SignedUrl | None]:
        keys, life, now = list(map(self._key, paths)), signature_life(seconds), int(time.time())
        if self._anonymous:
            return [None] * len(paths)
        with self._errors("sign", paths[0]):
            if self._needs_botocore:
                # In this order, a renewal in between only makes the URLs shorter than need be.
                life, known = self._seconds_left(life)
                client = self._signer(self._keys())
            else:
                client, known = self._client(), not setting("AWS_SESSION_TOKEN")
            urls = obstore.sign(client, "GET", keys, timedelta(seconds=life))
        return [SignedUrl(url, now + life if known else 0) for url in urls]

    def _seconds_left(self, most: int) -> tuple[int, bool]:
        """A URL ends with the session that signed it. Also says whether that end is known."""
        from botocore.credentials import RefreshableCredentials

        keys = self._keys()
        if not isinstance(self._credentials, RefreshableCredentials):
            return most, not keys.token
        # botocore tells only whether a session ends within a given time.
        ends_within = self._credentials.refresh_needed
        return max(1, bisect.bisect_left(range(1, most + 1), True, key=ends_within)), True

    def _new_signer(self, keys: Any) -> S3Store:
        return self._open(lambda: _for_obstore(keys))

    def _connect(self, **settings: Any) -> S3Store:
        if not self._needs_botocore:
            return self._open(None, **settings)
        _ = self._credentials  # Their lack is named here, and not from inside obstore.
        return self._open(lambda: _for_obstore(self._keys()), **settings)

    def _open(self, provider: Any, **settings: Any) -> S3Store:
        options = self._address.options
        config: Any = {key: options[it] for it, key in _CONFIG_KEYS.items() if it in options}
        if "ssekmskeyid" in options:
            config.setdefault("server_side_encryption", "aws:kms")
        region, endpoint = options.get("region"), options.get("endpoint")
        profile = self._session.get_scoped_config() if self._needs_botocore else {}
        if not setting("AWS_REGION", "AWS_DEFAULT_REGION"):
            region = region or profile.get("region")
        if not setting("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
            endpoint = endpoint or profile.get("endpoint_url")
        if region:
            config["region"] = region
        if endpoint:
            # The second overrides the first, and the environment may have set it.
            config |= {"endpoint": endpoint, "aws_endpoint_url_s3": endpoint}
            config["virtual_hosted_style_request"] = False
        # Not every server has the bulk call, which obstore would use even for one file.
        config["disable_bulk_delete"] = True
        return S3Store(self._address.host, config=config, credential_provider=provider, **settings)

    @property
    def _session(self) -> Any:
        """One that has credentials. Until there is one, each call looks for them again."""
        if self._found is not None:
            return self._found
        with _botocore_errors(self.url, "sign in to", self._address.host):
            session = _new_session(self._address)
            if session.get_credentials() is None:
                raise StoreError(
                    f"store {self.url} has no credentials. Set AWS_ACCESS_KEY_ID and "
                    "AWS_SECRET_ACCESS_KEY, name a profile, or set AWS_SKIP_SIGNATURE=true for a "
                    "public bucket."
                )
        self._found = session
        return session

    @property
    def _credentials(self) -> Any:
        return self._session.get_credentials()

    def _keys(self) -> Any:
        """Renews them if they end soon."""
        credentials = self._credentials
        try:
            return credentials.get_frozen_credentials()
        except Exception:
            raise OSError("the token request failed") from None


def _new_session(address: Address) -> Any:
    import botocore.session

    session = botocore.session.Session(profile=address.options.get("profile"))
    # A role is assumed in this region. botocore reads only AWS_DEFAULT_REGION.
    if region := address.options.get("region") or setting("AWS_REGION"):
        session.set_config_variable("region", region)
    return session


def _for_obstore(keys: Any) -> dict[str, Any]:
    return {
        "access_key_id": keys.access_key,
        "secret_access_key": keys.secret_key,
        "token": keys.token,
        "expires_at": datetime.now(UTC) + _CREDENTIAL_LIFE,
    }


@contextlib.contextmanager
def _botocore_errors(url: str, action: str, path: str) -> Iterator[None]:
    from botocore import exceptions

    try:
        yield
    except exceptions.ProfileNotFound as error:
        raise StoreError(
            f"store {url} needs the AWS profile {error.kwargs['profile']!r}, which is not "
            "configured. Add it to ~/.aws/config, or name another."
        ) from None
    except exceptions.ClientError as error:
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        report = f"status code: {status} <Code>{error.response['Error'].get('Code')}</Code>"
        raise remote.explain(url, action, path, report) from None
    except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
        raise remote.explain(url, action, path, str(error)) from None
    except exceptions.BotoCoreError:
        raise remote.explain(url, action, path, "the token request failed") from None


class _StoreWithAcl(_Store):
    """An ACL must come with the request that starts a file, and with no other."""

    def _put_whole(self, key: str, data: bytes, attributes: dict[str, str]) -> None:
        self._write("put_object", key, Body=data, **self._settings(attributes))

    def _put_parts(self, key: str, pieces: Iterator[bytes], attributes: dict[str, str]) -> None:
        started = self._write("create_multipart_upload", key, **self._settings(attributes))
        write = functools.partial(self._write, key=key, UploadId=started["UploadId"])
        try:
            parts = []
            for number, data in enumerate(in_blocks(pieces, PART_BYTES), 1):
                sent = write("upload_part", PartNumber=number, Body=data)
                parts.append({"PartNumber": number, "ETag": sent["ETag"]})
            write("complete_multipart_upload", MultipartUpload={"Parts": parts})
        except Exception:
            with contextlib.suppress(StoreError):
                write("abort_multipart_upload")
            raise

    def _write(self, operation: str, key: str, **arguments: Any) -> Any:
        path = key.removeprefix(self._prefix)
        with _botocore_errors(self.url, "write", path):
            send = getattr(self._writer, operation)

        def request() -> Any:
            with _botocore_errors(self.url, "write", path):
                return send(Bucket=self._address.host, Key=key, **arguments)

        return remote.with_retries(request)

    def _settings(self, attributes: dict[str, str]) -> dict[str, str]:
        options = self._address.options
        settings = {key: options[it] for it, key in _BOTOCORE_KEYS.items() if it in options}
        if "ssekmskeyid" in options:
            settings.setdefault("ServerSideEncryption", "aws:kms")
        return settings | {name.replace("-", ""): value for name, value in attributes.items()}

    @functools.cached_property
    def _writer(self) -> Any:
        from botocore.config import Config

        endpoint = self._address.options.get("endpoint")
        return self._session.create_client(
            "s3",
            endpoint_url=endpoint,
            config=Config(
                connect_timeout=remote.RETRY_POLICY.connect_seconds,
                read_timeout=remote.RETRY_POLICY.silence_seconds,
                retries={"mode": "standard", "total_max_attempts": 1},
                request_checksum_calculation="when_required",
                s3={"addressing_style": "path" if endpoint else "auto"},
            ),
        )
