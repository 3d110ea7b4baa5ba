"""Create clients for S3 and compatible services, and interpret their errors.

Clients come from obstore, and are configured only by the AWS_* environment variables. The files in
~/.aws are not read. obstore reports the details of a failure only as text, so this module also
extracts them for filesystem.py, through which the rest of the package reads and writes.
"""

import os
import re
from collections.abc import Iterator
from datetime import timedelta
from functools import lru_cache
from typing import Any

from obstore.store import S3Store

from lcmd_dask.errors import LcmdError, TransientError

# Each set of variables is one way to sign in. We require one, because the client would otherwise
# ask the cloud's metadata address, and hang on a machine outside the cloud.
_CREDENTIAL_VARIABLES = (
    {"AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"},
    {"AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"},
    {"AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"},
    {"AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"},
    {"AWS_METADATA_ENDPOINT"},
)
# The variables that can name the server, in order of precedence.
_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
# The values that obstore reads as true.
_TRUE_VALUES = ("1", "true", "on", "yes", "y")

# The Dask setting for how long a failing request is retried.
_RETRY_CONFIG_KEY = "lcmd.retry"
# Retries reuse a signature that can expire, so obstore advises less than five minutes of them.
_MAX_RETRY_SECONDS = 290
# In effect, only the timeout ends the retries. obstore's default of ten lasts three seconds.
_MAX_RETRIES = 10_000

# The failures that the client retries: a server's fault, throttling, and a broken connection.
_TRANSIENT_FAILURE = re.compile(r"status code: (5\d\d|408|429)|HTTP error|<Code>RequestTimeout<")
# The server's XML reply, which obstore quotes in its errors.
_ERROR_REPLY = re.compile(r"<Code>(?P<code>.*?)</Code>\s*<Message>(?P<message>.*?)</Message>")
# A path segment that is empty, "." or "..", or a control character.
_INVALID_IN_PATH = re.compile(r"(^|/)\.{0,2}(/|$)|[\x00-\x1f\x7f]")


def get_s3_client(url: str) -> S3Store:
    """Return a client for the objects under an s3:// prefix. Clients are cached."""
    variables = tuple((name, os.environ[name]) for name in os.environ if name.startswith("AWS_"))
    return _create_client(url, variables, _retry_seconds())


def _retry_seconds() -> float:
    import dask.config
    from dask.utils import parse_timedelta

    return min(parse_timedelta(dask.config.get(_RETRY_CONFIG_KEY, "3 minutes")), _MAX_RETRY_SECONDS)


@lru_cache(maxsize=64)
def _create_client(
    url: str, variables: tuple[tuple[str, str], ...], retry_seconds: float
) -> S3Store:
    """Create a client. It reads the environment itself; `variables` is for checks and caching."""
    _check_variables(url, {name: value.lower() for name, value in variables if value})
    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    if not re.fullmatch(r"[\w.-]+", bucket, re.ASCII):
        raise LcmdError(f"{url}: {bucket!r} is not the name of a bucket")
    retries: Any = {"max_retries": _MAX_RETRIES, "retry_timeout": timedelta(seconds=retry_seconds)}
    try:
        return S3Store(bucket, prefix=prefix or None, retry_config=retries)
    except ValueError as error:
        raise LcmdError(f"{url}: {storage_error_message(error)}") from error


def _check_variables(url: str, variables: dict[str, str]) -> None:
    """Raise if the variables give no credentials, or an endpoint that the client would refuse."""
    is_anonymous = variables.get("AWS_SKIP_SIGNATURE") in _TRUE_VALUES
    has_credentials = any(names <= variables.keys() for names in _CREDENTIAL_VARIABLES)
    if not is_anonymous and not has_credentials:
        raise LcmdError(
            f"{url}: no credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
            "AWS_SKIP_SIGNATURE=true for a public bucket, or AWS_METADATA_ENDPOINT for a VM's role"
        )
    allows_http = variables.get("AWS_ALLOW_HTTP") in _TRUE_VALUES
    for name, value in variables.items():
        if name.startswith("AWS_ENDPOINT"):
            if not value.startswith(("https://", "http://")):
                raise LcmdError(f"{url}: {name} must start with https:// or http://")
            if value.startswith("http://") and not allows_http:
                raise LcmdError(f"{url}: {name} is not encrypted: set AWS_ALLOW_HTTP=true")


def storage_error_message(error: Exception) -> str:
    """Return the server's message and code, or else the first line of the client's message."""
    if reply := _ERROR_REPLY.search(str(error)):
        return f"{reply['message'].rstrip('.')} ({reply['code']})"
    return str(error).partition("\n")[0]


def storage_error_code(error: Exception) -> str | None:
    """Return the server's code for a failure, such as "AccessDenied", or None if it sent none."""
    reply = _ERROR_REPLY.search(str(error))
    return reply["code"] if reply else None


def is_transient_s3_error(error: Exception) -> bool:
    """Return whether a request failed by an outage or by throttling, rather than being refused."""
    message, _, _debug_details = str(error).partition("Debug source")
    return bool(_TRANSIENT_FAILURE.search(message))


def is_range_past_end(error: Exception) -> bool:
    """Return whether a request failed because its byte range begins beyond the object's end."""
    return "status code: 416" in str(error)


def is_addressable_key(key: str) -> bool:
    """Return whether obstore can request a key. S3 allows any text, but obstore needs a path."""
    return not _INVALID_IN_PATH.search(key)


def list_keys_with_botocore(url: str, subfolder: str) -> Iterator[dict[str, Any]]:
    """Yield the objects in a subfolder of `url`, as entries like those of obstore's listing.

    This is the fallback for a prefix with a key that obstore cannot request, as obstore then drops
    the whole page of its listing.
    """
    import botocore.session
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError

    # Ignore AWS_PROFILE and the files in ~/.aws, as obstore does.
    session = botocore.session.Session({"profile": (None, None, None, None)})
    for name in ("config_file", "credentials_file"):
        session.set_config_variable(name, os.devnull)
    is_anonymous = os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in _TRUE_VALUES
    signing = {"signature_version": botocore.UNSIGNED} if is_anonymous else {}
    endpoints = [os.environ[name] for name in _ENDPOINT_VARIABLES if os.environ.get(name)]

    bucket, _, prefix = f"{url}/".removeprefix("s3://").partition("/")
    try:
        client = session.create_client(
            "s3",
            region_name=os.environ.get("AWS_REGION"),
            endpoint_url=endpoints[0] if endpoints else None,
            config=Config(retries={"mode": "standard", "max_attempts": 12}, **signing),
        )
        pages = client.get_paginator("list_objects_v2").paginate(
            Bucket=bucket, Prefix=f"{prefix}{subfolder}/" if subfolder else prefix
        )
        for page in pages:
            for entry in page.get("Contents", ()):
                path = entry["Key"].removeprefix(prefix).rstrip("/")
                yield {"path": path, "size": entry["Size"], "e_tag": entry["ETag"]}
    except (BotoCoreError, ClientError) as error:
        # obstore has just been allowed the same listing, so this is not a refusal.
        raise TransientError(f"{url}: cannot list: {storage_error_message(error)}") from error
