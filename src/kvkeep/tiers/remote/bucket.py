"""S3, Google Cloud Storage and Azure Blob Storage, through obstore."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, ClassVar

import numpy as np
import obstore
from obstore import exceptions

from kvkeep.arrays import Bytes
from kvkeep.tiers.format.scratch import scratch
from kvkeep.tiers.remote.address import Address
from kvkeep.tiers.remote.backend import Backend, Listed, RefusedError

_TRANSFER_SECONDS = 5  # on top of the timeout; whoever waits for a request gives up sooner
_LARGEST_NOTE = 1 << 20
_CHUNK_BYTES = 1 << 20
_PAGE = 1000
_NOT_TEXT = {"config", "client_options", "retry_config", "credential_provider"}  # to obstore


class Bucket(Backend):
    _first_process: ClassVar[int | None] = None

    def __init__(self, address: Address, timeout: float) -> None:
        if not address.host or address.port or address.user or address.password:
            raise ValueError(
                "write it as s3://bucket[/prefix][?endpoint=URL], and give credentials "
                "in the usual variables or profile"
            )
        self.budget = address.size("budget", "100GiB")
        options: dict[str, Any] = address.options
        if wrong := _NOT_TEXT.intersection(options):
            raise ValueError(f"{min(wrong)} is not an option that a URL can give")
        if not options.get("endpoint", "https://").startswith(("http://", "https://")):
            raise ValueError("endpoint must begin with https:// or http://")
        if address.scheme == "s3":
            # Entries carry checksums, so a SHA-256 of each would only halve the speed.
            options = {"unsigned_payload": True} | _aws_profile(options) | options
        wait = timedelta(seconds=timeout)
        try:
            self._store = obstore.store.from_url(
                f"{address.scheme}://{address.host}{address.path}",
                client_options={
                    "allow_http": True,  # only if the endpoint says so
                    "connect_timeout": wait,
                    "timeout": wait + timedelta(seconds=_TRANSFER_SECONDS),
                },
                retry_config={"max_retries": 2, "retry_timeout": wait},
                **options,
            )
        except exceptions.BaseError as error:
            raise ValueError(str(error).splitlines()[0]) from None

    def connect(self) -> None:
        # A forked child shares obstore's event loop, and a request from it would crash the parent.
        Bucket._first_process = Bucket._first_process or os.getpid()
        if Bucket._first_process != os.getpid():
            raise ConnectionError("its client does not survive a fork: start processes with spawn")
        with _translating():  # unlike a read, this tells a missing bucket from a missing object
            self._store.list_with_delimiter("kvkeep-probe")

    def get(self, names: Sequence[str]) -> list[bytes | None]:
        return list(map(self._note, names))

    def put(self, notes: Sequence[tuple[str, bytes]]) -> list[None]:
        with _translating():
            for name, note in notes:
                self._store.put(name, note, use_multipart=False)
        return [None] * len(notes)

    def read(self, name: str, data: Bytes, trailer: Bytes) -> bool:
        with _translating(), suppress(FileNotFoundError):
            if (found := self._store.get(name)).meta["size"] != len(data) + len(trailer):
                return False
            # Collected whole, it would pass through fresh memory, for a quarter more CPU time.
            for chunk in found.stream(_CHUNK_BYTES):
                data, rest = _pour(np.frombuffer(chunk, np.uint8), data)
                trailer, _ = _pour(rest, trailer)
            return not len(trailer)
        return False

    def write(self, name: str, data: Bytes, trailer: Bytes) -> None:
        whole = np.concatenate((data, trailer), out=scratch("object", len(data) + len(trailer)))
        with _translating():
            self._store.put(name, obstore.Bytes(whole.data), use_multipart=False)

    def keep(self, items: Sequence[Listed]) -> list[bool]:
        """Only writing an object again could renew it."""
        return [not item.size or self._size(item.name) > item.size for item in items]

    def scan(self, folder: str) -> Iterator[list[Listed]]:
        with _translating():
            for page in self._store.list(folder, chunk_size=_PAGE):
                yield [Listed(o["path"], o["size"], o["last_modified"].timestamp()) for o in page]

    def delete(self, names: Sequence[str]) -> None:
        with _translating(), suppress(FileNotFoundError):
            self._store.delete(list(names))

    def _note(self, name: str) -> bytes | None:
        with _translating(), suppress(FileNotFoundError):
            if (found := self._store.get(name)).meta["size"] < _LARGEST_NOTE:
                return bytes(found.bytes())
        return None

    def _size(self, name: str) -> int:
        with _translating(), suppress(FileNotFoundError):
            return self._store.head(name)["size"]
        return 0


def _pour(source: Bytes, target: Bytes) -> tuple[Bytes, Bytes]:
    """Copies what fits. Returns what is left of the target, and of the source."""
    size = min(len(source), len(target))
    target[:size] = source[:size]
    return target[size:], source[size:]


def _aws_profile(options: dict[str, Any]) -> dict[str, Any]:
    """obstore reads the AWS_* variables, but only boto3 knows profiles, SSO and the like."""
    if "AWS_ACCESS_KEY_ID" in os.environ or {"access_key_id", "skip_signature"} & set(options):
        return {}
    import boto3  # noqa: PLC0415 - slow, and seldom needed
    from botocore.exceptions import BotoCoreError  # noqa: PLC0415
    from obstore.auth.boto3 import Boto3CredentialProvider  # noqa: PLC0415

    try:
        session = boto3.Session()
        if session.get_credentials() is None:
            raise ValueError("found no AWS credentials: set AWS_PROFILE, or AWS_ACCESS_KEY_ID")
        client = session.client("s3", region_name=options.get("region")).meta
    except BotoCoreError as error:
        raise ValueError(str(error)) from None
    profile = {"credential_provider": Boto3CredentialProvider(session)}
    if not client.endpoint_url.endswith(".amazonaws.com"):
        profile["endpoint"] = client.endpoint_url
    return profile


@contextmanager
def _translating() -> Iterator[None]:
    """Keeps only an error's gist: a server's reply can quote the request's credentials."""
    try:
        yield
    except (exceptions.BaseError, FileNotFoundError) as error:
        text = str(error)
        status = re.search(r"status code: (\d{3}[\w ]*)", text)
        code = re.search(r"<Code>(\w+)</Code>", text)
        if "redirect without LOCATION" in text:  # how S3 answers in every other region
            raise RefusedError("the bucket is in another region: add ?region= to the URL") from None
        if not status:
            cause = re.search(r"InvalidCertificate|TimedOut|ConnectionRefused|dns error", text)
            gist = f"no answer ({cause[0] if cause else type(error).__name__})"
            raise (RefusedError if "Certificate" in gist else ConnectionError)(gist) from None
        gist = f"HTTP {status[1].strip()}" + (f" ({code[1]})" if code else "")
        if status[1].startswith(("5", "408", "429")):
            raise ConnectionError(gist) from None
        raise RefusedError(f"check the bucket, its region and the credentials: {gist}") from None
