"""KV pages: who holds each, and which hold a prefix that another request can reuse."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from specrelease_pod.fault import FaultError, FaultKind


@dataclass(slots=True)
class PageTable:
    pages: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)
    """For each leading page that is full and committed, a hash of all tokens up to its end."""
    is_scratch: bool = False
    """Its pages do not hold its tokens, so no one may adopt them."""
    salt: bytes = field(default=b"", repr=False)
    """Part of every key, so that it shares pages only with tables that have the same."""


class PagePool:
    """Every page is free, held by one or more tables, or idle with a prefix worth keeping."""

    def __init__(self, pages: int, page_tokens: int, most_idle: int | None = None) -> None:
        self.size = pages
        self.page_tokens = page_tokens
        self._most_idle = pages if most_idle is None else most_idle
        # A stack, so that a lightly used pool touches little memory.
        self._free = list(reversed(range(pages)))
        self._holders = [0] * pages
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._lineage = 0

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def grow(self, table: PageTable, tokens: int) -> bool:
        """Make `table` cover `tokens` positions, or change nothing."""
        missing = self.pages_for(tokens) - len(table.pages)
        if missing > self.available:
            return False
        for _ in range(missing):
            if not self._free:
                self._evict()
            page = self._free.pop()
            self._holders[page] = 1
            table.pages.append(page)
        return True

    def shrink(self, table: PageTable, tokens: int) -> None:
        keep = self.pages_for(tokens)
        del table.keys[keep:]
        # Last page first, so that a prefix is evicted from its end.
        while len(table.pages) > keep:
            page = table.pages.pop()
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._key_of:
                self._idle[page] = None
            else:
                self._free.append(page)
        while len(self._idle) > self._most_idle:
            self._evict()

    def find_prefix(self, salt: bytes, tokens: Sequence[int]) -> PageTable:
        """The cached pages that `tokens` begins with. The table does not hold them."""
        table = PageTable(salt=salt)
        while (len(table.pages) + 1) * self.page_tokens <= len(tokens):
            key = self._next_key(table, tokens)
            page = self._page_of.get(key)
            if page is None:
                break
            table.pages.append(page)
            table.keys.append(key)
        return table

    def adopt_prefix(self, table: PageTable, tokens: Sequence[int]) -> int:
        """Start an empty table with the cached pages that `tokens` begins with; their length."""
        found = self.find_prefix(table.salt, tokens)
        table.pages, table.keys = found.pages, found.keys
        for page in found.pages:
            self._idle.pop(page, None)
            self._holders[page] += 1
        return len(table.pages) * self.page_tokens

    def lend(self, table: PageTable, pages: Sequence[int]) -> None:
        """Start an empty table with pages that others hold too, for timing a long context."""
        table.is_scratch = True
        table.pages += pages
        for page in pages:
            self._holders[page] += 1

    def offer_prefix(self, table: PageTable, tokens: Sequence[int], committed: int) -> None:
        """Let others adopt the pages that the first `committed` tokens fill."""
        while (len(table.keys) + 1) * self.page_tokens <= committed and not table.is_scratch:
            key, page = self._next_key(table, tokens), table.pages[len(table.keys)]
            table.keys.append(key)
            if key not in self._page_of:
                self._page_of[key], self._key_of[page] = page, key

    def forget_prefixes(self) -> None:
        """Nothing computed so far, or built on it, is ever adopted again."""
        self._lineage += 1
        while self._idle:
            self._evict()
        self._page_of.clear()
        self._key_of.clear()

    def is_private(self, page: int) -> bool:
        return self._holders[page] == 1 and page not in self._key_of

    def check(self, tables: Iterable[PageTable]) -> None:
        """Given every table there is, that each page is accounted for exactly once."""
        held = Counter(page for table in tables for page in table.pages)
        unheld = Counter([*self._free, *self._idle])
        astray = sum(
            held[page] != self._holders[page] or unheld[page] != (held[page] == 0)
            for page in range(self.size)
        )
        if astray:
            raise FaultError(
                FaultKind.CACHE_INVARIANT, "pages are neither free nor owned", astray, 0
            )

    def _evict(self) -> None:
        page, _ = self._idle.popitem(last=False)
        del self._page_of[self._key_of.pop(page)]
        self._free.append(page)

    def _root_key(self, table: PageTable) -> bytes:
        return hashlib.sha256(self._lineage.to_bytes(32) + table.salt).digest()

    def _next_key(self, table: PageTable, tokens: Sequence[int]) -> bytes:
        start = len(table.keys) * self.page_tokens
        parent = table.keys[-1] if table.keys else self._root_key(table)
        page = array("q", tokens[start : start + self.page_tokens])
        return hashlib.sha256(parent + page.tobytes()).digest()
