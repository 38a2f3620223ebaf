"""Refuses a small file that unpacks to a vast one, before any of it is read as rows."""

import zipfile
from typing import IO

import fsspec.compression

MAX_RATIO, ALWAYS_ALLOWED_BYTES = 500, 64_000_000
# A stream does not say how large it is, so it is judged by this much of its start.
_PROBED_BYTES = 1 << 20


def check_unpacked_size(packed: int, unpacked: int) -> None:
    if unpacked > max(ALWAYS_ALLOWED_BYTES, MAX_RATIO * packed):
        raise OSError(
            f"it unpacks to more than {ALWAYS_ALLOWED_BYTES // 10**6} MB, and to more than the limit of "
            f"{MAX_RATIO} times its size. If that is right, save it without compression"
        )


def check_zip(file: IO[bytes]) -> None:
    """Checks a zip archive or a workbook by the sizes that it declares, past which Python does not read."""
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
    check_unpacked_size(sum(each.compress_size for each in members), sum(each.file_size for each in members))


def check_stream(file: IO[bytes], compression: str) -> None:
    """Checks a file under one of fsspec's compressions, such as gzip, by unpacking its start."""
    unpacked = 0
    with fsspec.compression.compr[compression](file, mode="rb") as stream:
        while file.tell() < _PROBED_BYTES and (chunk := stream.read(1 << 20)):
            unpacked += len(chunk)
            check_unpacked_size(file.tell(), unpacked)
