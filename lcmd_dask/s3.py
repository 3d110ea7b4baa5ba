"""Clients for S3 and its likes, configured by the AWS_* variables alone."""

import os
import re
from collections.abc import Iterator
from datetime import timedelta
from functools import lru_cache
from typing import Any

from obstore.store import S3Store

from lcmd_dask.errors import LcmdError, TransientError

# With none of these, the client would ask the cloud's metadata address, and hang off the cloud.
_WAYS_TO_SIGN_IN = (
    {"AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"},
    {"AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"},
    {"AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"},
    {"AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"},
    {"AWS_METADATA_ENDPOINT"},
)
_TRUE = ("1", "true", "on", "yes", "y")
_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_RETRY_SETTING = "lcmd.retry"
# What the client tries again: a server's fault, throttling, and a connection that fails.
_PASSING = re.compile(r"status code: (5\d\d|408|429)|HTTP error|<Code>RequestTimeout<")


def get_s3_client(url: str) -> S3Store:
    """The objects under an s3:// prefix."""
    names = [name for name in os.environ if name.startswith("AWS_")]
    return _client(url, tuple((name, os.environ[name]) for name in names), _retry_seconds())


def _retry_seconds() -> float:
    import dask.config
    from dask.utils import parse_timedelta

    # A request is signed once, and obstore advises to stay below five minutes.
    return min(parse_timedelta(dask.config.get(_RETRY_SETTING, "3 minutes")), 290)


@lru_cache(maxsize=64)
def _client(url: str, variables: tuple[tuple[str, str], ...], retry_seconds: float) -> S3Store:
    given = {name: value.lower() for name, value in variables if value}
    anonymous = given.get("AWS_SKIP_SIGNATURE") in _TRUE
    if not anonymous and not any(way <= given.keys() for way in _WAYS_TO_SIGN_IN):
        raise LcmdError(
            f"{url}: no credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
            "AWS_SKIP_SIGNATURE=true for a public bucket, or AWS_METADATA_ENDPOINT for a VM's role"
        )
    for name, value in given.items():
        if name.startswith("AWS_ENDPOINT"):
            if not value.startswith(("https://", "http://")):
                raise LcmdError(f"{url}: {name} must start with https:// or http://")
            if value.startswith("http://") and given.get("AWS_ALLOW_HTTP") not in _TRUE:
                raise LcmdError(f"{url}: {name} is not encrypted: set AWS_ALLOW_HTTP=true")
    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    if not re.fullmatch(r"[\w.-]+", bucket, re.ASCII):
        raise LcmdError(f"{url}: {bucket!r} is not the name of a bucket")
    # The default of ten retries is spent in three seconds.
    retries: Any = {"max_retries": 10_000, "retry_timeout": timedelta(seconds=retry_seconds)}
    try:
        return S3Store(bucket, prefix=prefix or None, retry_config=retries)
    except ValueError as error:
        raise LcmdError(f"{url}: {storage_error_message(error)}") from error


def storage_error_message(error: Exception) -> str:
    """The server's own words, or else the first line of the client's long account."""
    if reply := re.search(r"<Code>(.*?)</Code>\s*<Message>(.*?)</Message>", str(error)):
        return f"{reply[2].rstrip('.')} ({reply[1]})"
    return str(error).partition("\n")[0]


def is_transient_s3_error(error: Exception) -> bool:
    """Whether the request failed for want of an answer, and not by a refusal."""
    return bool(_PASSING.search(str(error).partition("Debug source")[0]))


def is_range_past_end(error: Exception) -> bool:
    return "status code: 416" in str(error)


def is_addressable_key(key: str) -> bool:
    """S3 takes any text as a key, and obstore only what could be a path."""
    return not re.search(r"(^|/)\.{0,2}(/|$)|[\x00-\x1f\x7f]", key)


def list_keys_with_botocore(url: str, under: str) -> Iterator[dict[str, Any]]:
    """As obstore lists a prefix, for one with a key that makes it drop a whole page."""
    import botocore.session
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError

    anonymous = os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in _TRUE
    bucket, _, prefix = f"{url}/".removeprefix("s3://").partition("/")
    session = botocore.session.Session({"profile": (None, None, None, None)})
    # As for obstore, the files in ~/.aws have no say.
    for name in ("config_file", "credentials_file"):
        session.set_config_variable(name, os.devnull)
    signing = {"signature_version": botocore.UNSIGNED} if anonymous else {}
    try:
        service = session.create_client(
            "s3",
            region_name=os.environ.get("AWS_REGION"),
            endpoint_url=next(filter(None, map(os.environ.get, _ENDPOINTS)), None),
            config=Config(retries={"mode": "standard", "max_attempts": 12}, **signing),
        )
        for page in service.get_paginator("list_objects_v2").paginate(
            Bucket=bucket, Prefix=f"{prefix}{under}/" if under else prefix
        ):
            for item in page.get("Contents", ()):
                path = item["Key"].removeprefix(prefix).rstrip("/")
                yield {"path": path, "size": item["Size"], "e_tag": item["ETag"]}
    except (BotoCoreError, ClientError) as error:
        # The same listing has just been allowed.
        raise TransientError(f"{url}: cannot list: {storage_error_message(error)}") from error
