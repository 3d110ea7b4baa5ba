"""Ids for the images in archives, which stay the same as other archives come and go.

A member that a store knows keeps the id that it has there. A new member gets its own name if that
is free, and otherwise its name after that of its archive, such as `00001.tar/7.jpg`.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, islice
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from lcmd_dask.folders import absolute_url
from lcmd_dask.ids import IdList
from lcmd_dask.images.packed import PackedPath, parse_packed_path
from lcmd_dask.io.zip import utf8_name
from lcmd_dask.texts import TextSpool, sort_rows_on_disk


class ImageFile(NamedTuple):
    id: str
    path: str
    stamp: str


def _parts(path: str) -> PackedPath:
    return parse_packed_path(path) or PackedPath(path, "", "")


class KnownImages:
    """The images that a store has. They are read only if an input has archives.

    Parameters
    ----------
    read
        Returns the id, the path and the stamp of each.
    adding
        Whether they all stay, because the input has only additions. New members avoid their ids.
    relist
        Whether to list an archive again even if it has not changed.
    """

    def __init__(
        self,
        read: Callable[[], Iterable[tuple[str, str, str]]] = tuple,
        adding: bool = False,
        relist: bool = False,
    ) -> None:
        self._read, self.is_addition, self.relist = read, adding, relist
        self._reserved: list[IdList] = []

    @cached_property
    def _by_archive(self) -> tuple[dict[str, range], list[TextSpool]]:
        """The ids, paths and stamps sorted by archive, and the range that each archive has."""
        parts = ((parse_packed_path(file[1]), file) for file in self._read())
        rows = ((packed.file, packed.name, *file) for packed, file in parts if packed)
        urls, *_ = columns = [TextSpool() for _ in range(5)]
        TextSpool.fill_columns(columns, sort_rows_on_disk(rows, 5))
        ranges, start = {}, 0
        for url, count in Counter(urls).items():
            ranges[url] = range(start, start + count)
            start += count
        return ranges, columns[2:]

    def files_in_archive(self, url: str) -> list[ImageFile]:
        ranges, columns = self._by_archive
        rows = np.array(ranges.get(url, ()), int)
        return list(map(ImageFile, *(column.take(rows) for column in columns)))

    def stored_archive_urls(self, origin: str, files: Sequence[str]) -> list[str]:
        """Return the URL under which each archive is known. Its folder may have moved since."""
        urls, known = [absolute_url(file) for file in files], self._by_archive[0]
        vanished = defaultdict(list)
        for url in () if self.is_addition else known.keys() - set(urls):
            vanished[PurePath(url).name].append(url)

        def earlier(file: str, url: str) -> str:
            tail = f"/{_relative_name(origin, file)}"
            moved = [each for each in vanished[PurePath(url).name] if each.endswith(tail)]
            return moved[0] if url not in known and len(moved) == 1 else url

        return list(map(earlier, files, urls))

    def reserve_ids(self, ids: IdList) -> None:
        """Keep new members from these ids, which another input of the same update has."""
        self._reserved.append(ids)

    def taken_names(self) -> Iterator[str]:
        """Yield the ids and the member names that a new member may not use as its id."""
        for item, path, _ in self._read() if self.is_addition else ():
            yield from {item, _parts(path).name or item}
        yield from chain.from_iterable(self._reserved)


def _relative_name(origin: str, file: str) -> str:
    return file.removeprefix(origin).lstrip("/") or PurePath(file).name


def _kept_ids(paths: Sequence[str], known: Sequence[ImageFile]) -> list[str]:
    """Return the id that each member of one archive has in the store, or "" for a new member."""
    ids: dict[str, dict[str, str]] = defaultdict(dict)
    for file in known:
        _, address, name = _parts(file.path)
        ids[utf8_name(name)].setdefault(address, file.id)
    members = [(ids[utf8_name(name)], address) for _, address, name in map(_parts, paths)]
    # Of several members with one name, those that have not moved have the first claim.
    kept = [by_address.pop(address, "") for by_address, address in members]
    for number, (by_address, _) in enumerate(members):
        if by_address and not kept[number]:
            kept[number] = by_address.pop(next(iter(by_address)))
    return kept


def _qualified(
    origin: str, file: str, names: list[str], is_taken: Callable[..., bool]
) -> list[str]:
    """Put the archive's name before the names, with as many of its folders as make them unique."""
    parts = absolute_url(file).strip("/").split("/")
    shortest = len(_relative_name(origin, file).split("/"))
    prefixes = ["/".join(parts[-depth:]) for depth in range(shortest, len(parts) + 1)]
    for prefix in chain(prefixes, (f"{prefixes[0]}~{copy}" for copy in itertools.count(2))):
        seen: Counter[str] = Counter()
        ids = []
        for name in names:
            seen[name] += 1
            ids.append(f"{prefix}/{name}" if seen[name] == 1 else f"{prefix}/{seen[name]}/{name}")
        if not is_taken(ids):
            break
    return ids


def assign_member_ids(
    origin: str,
    files: Sequence[str],
    listings: Iterable[list[tuple[str, str]]],
    known: KnownImages,
    names_are_ids: bool = False,
) -> tuple[IdList, TextSpool, TextSpool]:
    """Return the ids, paths and stamps of the members of some archives.

    `listings` has the paths and stamps in each of the `files`. Names that `are_keys` were chosen
    as ids by the user, so in an addition they stand for the store's items of those ids.
    """
    counts: list[int] = []

    def rows() -> Iterator[tuple[str, str, str, str]]:
        for url, listing in zip(known.stored_archive_urls(origin, files), listings, strict=True):
            counts.append(len(listing))
            kept = _kept_ids([path for path, _ in listing], known.files_in_archive(url))
            for item, (path, stamp) in zip(kept, listing, strict=True):
                yield item, _parts(path).name, path, stamp

    kept, names, paths, stamps = TextSpool(), IdList((), origin), TextSpool(), TextSpool()
    TextSpool.fill_columns([kept, names, paths, stamps], rows())
    name_index = names.build_index()
    shared = set(names[name_index.possible_duplicates()])
    reserved = () if names_are_ids else known.taken_names()
    taken = IdList(chain(filter(None, kept), reserved)).build_index()
    # Of the names that several members have, these are in use, or belong to a known member.
    used = {name for name, item in zip(names, kept, strict=True) if item and name in shared}

    def is_taken(ids: list[str]) -> bool:
        return bool((taken.find(ids) >= 0).any() or (name_index.find(ids) >= 0).any())

    def ids() -> Iterator[str]:
        all_kept, all_names = iter(kept), iter(names)
        for file, count in zip(files, counts, strict=True):
            own, own_names = list(islice(all_kept, count)), list(islice(all_names, count))
            # A key that one table repeats is a mistake, and is left to be refused.
            clashing, earlier = [], used.intersection(own_names) if names_are_ids else used
            for number, is_free in enumerate(taken.find(own_names) < 0):
                name = own_names[number]
                if not own[number] and is_free and name not in earlier:
                    own[number] = name
                    if name in shared:
                        used.add(name)
                elif not own[number]:
                    clashing.append(number)
            longer = _qualified(origin, file, [own_names[n] for n in clashing], is_taken)
            for number, item in zip(clashing, longer, strict=True):
                own[number] = item
            yield from own

    return IdList(ids(), origin), paths, stamps
