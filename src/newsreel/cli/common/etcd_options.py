"""The options for reaching etcd. With `@etcd_options`, a command gets them as `etcd_config`."""

import os
from pathlib import Path
from typing import Annotated

from newsreel.cli.common.options import UsageError, as_path, given, option_group, shared_option
from newsreel.cluster.keyspace.etcd.config import EtcdConfig

_PASSWORD_VARIABLE = "NEWSREEL_ETCD_PASSWORD"


def _etcd_config(
    etcd: Annotated[
        str | None, shared_option("etcd", "URL,URL", "The etcd that holds the cluster's records.")
    ] = None,
    etcd_prefix: Annotated[
        str | None, shared_option("etcd-prefix", "PATH", "The cluster's place among etcd's keys.")
    ] = None,
    etcd_ca_file: Annotated[
        Path | None,
        shared_option(
            "etcd-ca-file", "FILE", "The authority that signed etcd's certificate.", parser=as_path
        ),
    ] = None,
    etcd_cert_file: Annotated[
        Path | None,
        shared_option("etcd-cert-file", "FILE", "The certificate to show to etcd.", parser=as_path),
    ] = None,
    etcd_key_file: Annotated[
        Path | None,
        shared_option("etcd-key-file", "FILE", "The key of that certificate.", parser=as_path),
    ] = None,
    etcd_user: Annotated[
        str | None, shared_option("etcd-user", "NAME", f"Log in, with ${_PASSWORD_VARIABLE}.")
    ] = None,
) -> EtcdConfig | None:
    options = given(
        prefix=etcd_prefix,
        ca_file=etcd_ca_file,
        cert_file=etcd_cert_file,
        key_file=etcd_key_file,
        user=etcd_user,
    )
    if etcd is None:
        if options:
            flag = "--etcd-" + next(iter(options)).replace("_", "-")
            raise UsageError(f"{flag} means nothing without --etcd. Add etcd's URL.")
        return None
    if etcd_user is not None:
        options["password"] = os.environ.get(_PASSWORD_VARIABLE)
        if not options["password"]:
            raise UsageError(f"--etcd-user needs its password in {_PASSWORD_VARIABLE}.")
    return EtcdConfig(etcd.split(","), **options)


etcd_options = option_group(_etcd_config, into="etcd_config")
