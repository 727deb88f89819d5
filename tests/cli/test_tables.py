from pubsub_udp.cli import tables


def test_a_table_too_long_to_fold_looks_like_a_short_one(monkeypatch):
    def drawn():
        console = tables.open_console(is_terminal=False)
        with console.capture() as captured:
            rows = [("温度", None, 12_345), ("a/long/name", None, 7)]
            console.print(tables.table(("topic", "empty", ">n"), rows)[-1])
        return captured.get()

    short = drawn()
    monkeypatch.setattr(tables, "MOST_FOLDED_ROWS", 1)
    assert drawn() == short and "12,345" in short
