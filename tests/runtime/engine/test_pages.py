import pytest

from specrelease_pod.fault import FaultError
from specrelease_runtime.engine.pages import PagePool, PageTable

TOKENS = list(range(12))


def cached(pool, tokens):
    table = PageTable()
    assert pool.grow(table, len(tokens))
    pool.offer_prefix(table, tokens, len(tokens))
    pool.shrink(table, 0)


def test_a_table_grows_wholly_or_not_at_all():
    pool, table = PagePool(2, 4), PageTable()
    assert not pool.grow(table, 9)
    assert (table.pages, pool.available) == ([], 2)
    assert pool.grow(table, 8)


def test_a_prefix_is_adopted_in_whole_pages_up_to_its_first_difference():
    pool = PagePool(8, 4)
    cached(pool, TOKENS)
    assert pool.adopt_prefix(PageTable(), TOKENS[:11]) == 8
    assert pool.adopt_prefix(PageTable(), [*TOKENS[:5], 99, *TOKENS[6:]]) == 4
    assert pool.adopt_prefix(PageTable(), TOKENS[4:]) == 0


def test_a_shared_page_is_free_only_when_its_last_holder_leaves():
    pool, first, second = PagePool(3, 4), PageTable(), PageTable()
    cached(pool, TOKENS)
    pool.adopt_prefix(first, TOKENS)
    pool.adopt_prefix(second, TOKENS)
    pool.shrink(first, 0)
    assert pool.available == 0
    pool.shrink(second, 0)
    assert pool.available == 3


def test_a_kept_prefix_gives_way_from_its_end():
    pool = PagePool(3, 4)
    cached(pool, TOKENS)
    assert pool.grow(PageTable(), 4)
    assert pool.adopt_prefix(PageTable(), TOKENS) == 8


def test_idle_prefixes_are_bounded_so_that_fresh_memory_stays_untouched():
    pool = PagePool(1000, 4, most_idle=3)
    for start in range(100):
        cached(pool, list(range(start, start + 12)))
    table = PageTable()
    pool.grow(table, 4)
    assert table.pages[0] < 6


def test_forgotten_prefixes_do_not_come_back_through_a_request_that_built_on_them():
    pool, table = PagePool(8, 4), PageTable()
    pool.grow(table, 12)
    pool.offer_prefix(table, TOKENS, 4)
    pool.forget_prefixes()
    pool.offer_prefix(table, TOKENS, 12)
    cached(pool, TOKENS[:4])
    assert pool.adopt_prefix(PageTable(), TOKENS) == 4


def test_the_check_finds_a_leaked_page_and_one_held_twice():
    pool, table = PagePool(4, 4), PageTable()
    pool.grow(table, 4)
    pool.check([table])
    for tables in ([], [table, table]):
        with pytest.raises(FaultError, match="neither free nor owned"):
            pool.check(tables)
