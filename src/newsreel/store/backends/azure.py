"""Azure Blob Storage. obstore moves the data."""

import base64
import hmac
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any
from urllib.parse import urlencode

import obstore
from obstore.store import AzureStore

from newsreel.model.errors import StoreError
from newsreel.store.address import Address
from newsreel.store.backends.bucket import BucketStore, is_on, setting, signature_life
from newsreel.store.base import SignedUrl

_SAS_VERSION = "2020-12-06"


class AzureBlobStore(BucketStore):
    def __init__(self, address: Address) -> None:
        self._config: Any = {}
        self._container, prefix = address.host, address.folder
        self._by_key = address.scheme == "azure"
        if not self._by_key:
            account, self._container, prefix = address.folder.split("/", 2)
            self._config = {"tenant_id": address.host, "account_name": account}
        if "endpoint" in address.options:
            self._config["endpoint"] = address.options["endpoint"]
        super().__init__(address.url, prefix)

    def sign(self, paths: Sequence[str], seconds: float) -> Sequence[SignedUrl | None]:
        keys, life = list(map(self._key, paths)), signature_life(seconds)
        # A SAS token cannot sign for another.
        token = setting("AZURE_STORAGE_SAS_TOKEN", "AZURE_STORAGE_SAS_KEY")
        if token or is_on("AZURE_SKIP_SIGNATURE"):
            return [None] * len(paths)
        expires = int(time.time()) + life
        # Under Entra ID, one call takes at most one request, for a delegation key.
        urls = self._request(
            "sign", paths[0], lambda it: obstore.sign(it, "GET", keys, timedelta(seconds=life))
        )
        account = self._account()
        found: list[SignedUrl | None] = []
        # Azure checks a signature against the blob's name, and obstore signs its escaped form.
        for key, url in zip(keys, urls, strict=True):
            place = url.partition("?")[0]
            if "account_key" in account:
                sas = _service_sas(account, f"{self._container}/{key}", expires)
                found.append(SignedUrl(f"{place}?{sas}", expires))
            else:
                # obstore keeps its delegation key to itself, so nothing else can sign.
                found.append(SignedUrl(url, expires) if "%" not in place else None)
        return found

    def _connect(self, **settings: Any) -> AzureStore:
        return AzureStore(self._container, config=self._config | self._account(), **settings)

    def _account(self) -> dict[str, str]:
        return _azure_account(self.url) if self._by_key else {}


def _service_sas(account: dict[str, str], blob: str, expires: int) -> str:
    """The query that lets anyone read a blob. With no start, it needs no clocks to agree."""
    end = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(expires))
    resource = f"/blob/{account['account_name']}/{blob}"
    # The empty lines are the optional fields of this version.
    text = f"r\n\n{end}\n{resource}\n\n\n\n{_SAS_VERSION}\nb" + 7 * "\n"
    signature = hmac.digest(base64.b64decode(account["account_key"]), text.encode(), "sha256")
    fields = {"sv": _SAS_VERSION, "sp": "r", "sr": "b", "se": end}
    return urlencode(fields | {"sig": base64.b64encode(signature).decode()})


def _azure_account(url: str) -> dict[str, str]:
    """The account and its key, by Gazette's names for them or by Azure's own."""
    connection = setting("AZURE_STORAGE_CONNECTION_STRING")
    fields = dict(field.partition("=")[::2] for field in connection.split(";"))
    name = setting("AZURE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT")
    key = setting("AZURE_ACCOUNT_KEY", "AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_KEY")
    account = {
        "account_name": name or fields.get("AccountName", ""),
        "account_key": key or fields.get("AccountKey", ""),
    }
    if not account["account_name"]:
        raise StoreError(
            f"store {url} belongs to no account. Set AZURE_ACCOUNT_NAME and AZURE_ACCOUNT_KEY, "
            "or write the URL as azure-ad://tenant/account/container/prefix/."
        )
    return {field: value for field, value in account.items() if value}
