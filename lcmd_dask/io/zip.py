"""List and read the members of zip files, without unpacking them.

An archive is listed once, which gives each member an *address*: its offset, sizes, compression and
checksum. From the address, a worker reads a member without parsing the archive's directory.
"""

import struct
import zipfile
import zlib
from collections.abc import Callable
from io import BytesIO
from lzma import LZMAError

from lcmd_dask.errors import LcmdError
from lcmd_dask.filesystem import Folder
from lcmd_dask.io.files import translate_damage_errors
from lcmd_dask.io.tar import ArchiveMember

# Bits of a member's flags.
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800
# A member's local header, which ends in the lengths of its name and its extra field.
_LOCAL_HEADER = struct.Struct("<4s22x2H")
_DAMAGE_ERRORS = zipfile.BadZipFile, zlib.error, LZMAError, NotImplementedError, struct.error


def utf8_name(name: str) -> str:
    """Repair a name that is UTF-8 but was read as code page 437.

    The standard says that a name without the UTF-8 flag is in that code page, but macOS and
    Info-ZIP write UTF-8 without setting the flag.
    """
    try:
        return name.encode("cp437").decode()
    except UnicodeError:
        return name


def list_zip(file: str, is_wanted: Callable[[str], bool]) -> list[ArchiveMember]:
    """Return the wanted members, sorted by name. Raise an error if any is encrypted."""
    folder, key = Folder.parent_and_key(file)
    with translate_damage_errors(file, "a zip file", *_DAMAGE_ERRORS), folder.open(key) as data:
        entries = zipfile.ZipFile(data).infolist()
    members = []
    for entry in entries:
        name = entry.filename if entry.flag_bits & _UTF8_NAME else utf8_name(entry.filename)
        if is_wanted(name) and not entry.is_dir():
            if entry.flag_bits & _ENCRYPTED:
                raise LcmdError(f"{file}: is encrypted: unpack it first")
            packing = entry.file_size, entry.compress_size, entry.compress_type, entry.CRC
            members.append(
                ArchiveMember(name, (entry.header_offset, *packing), entry.file_size, entry.CRC)
            )
    return sorted(members)


def read_zip(file: str, address: tuple[int, ...]) -> bytes:
    """Return the unpacked bytes of the member at an `address` from `list_zip`."""
    folder, key = Folder.parent_and_key(file)
    entry = zipfile.ZipInfo(key)
    start, entry.file_size, entry.compress_size, entry.compress_type, entry.CRC = address
    with translate_damage_errors(file, "a zip file", *_DAMAGE_ERRORS):
        header = folder.get_ranges(key, [start], _LOCAL_HEADER.size)
        _, name_length, extra_length = _LOCAL_HEADER.unpack(header)
        start += _LOCAL_HEADER.size + name_length + extra_length
        data = folder.get_ranges(key, [start], entry.compress_size)
        # Limit the read by the declared size, as the data could unpack to far more.
        return zipfile.ZipExtFile(BytesIO(data), "r", entry).read(entry.file_size + 1)
