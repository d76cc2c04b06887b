from specrelease_sandbox.node.logs import Log


async def test_a_follower_gets_the_tail_then_whole_lines_until_the_container_ends(tmp_path):
    log = Log(tmp_path / "log")
    log.write(b"one\ntwo\nthr")
    follower = log.read(tail=1, follow=True)
    assert [line.text for line in await anext(follower)] == [b"two\n"]
    log.write(b"ee\nfour")
    log.close()
    assert [line.text async for lines in follower for line in lines] == [b"three\n", b"four"]
    assert (tmp_path / "log").read_text() == "one\ntwo\nthree\nfour"
