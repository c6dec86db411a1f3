import pytest

from workers.envs.router.account import open_account
from workers.envs.router.ledger import Ledger
from workers.envs.router.settings import Worker


def priced(price):
    return Worker(model="m", provider="p", base_url="http://127.0.0.1/v1", price_in=price, price_out=price)


def test_the_token_counts_of_a_real_run_give_its_dollars(tmp_path):
    ledger = Ledger(tmp_path)
    for tag, price, *tokens in (
        ("@a", 0.8, 2723761, 912639),
        ("@b", 0.3, 2910742, 450239),
        ("@c", 0.4, 2831854, 767376),
    ):
        ledger.add(tag, priced(price), *tokens)
    with open_account(tmp_path, None) as account:
        dollars = {tag: own["cost_usd"] for tag, own in account.report()["api"].items()}
    assert dollars == {"@a": 2.9091, "@b": 1.0083, "@c": 1.4397, "_total": 5.3571}


def test_writers_share_a_ledger_and_a_torn_line_loses_no_other(tmp_path):
    one, other = Ledger(tmp_path), Ledger(tmp_path)
    one.epoch, other.epoch = 1, 2
    one.add("@a", priced(1), 1_000_000, 0)
    with (tmp_path / "calls.jsonl").open("a") as file:
        file.write('{"tag": "@a", "mod')
    assert other.cost_usd() == 1
    other.add("@a", priced(1), 0, 2_000_000)
    for ledger in (one, other, Ledger(tmp_path)):
        assert [ledger.by_tag(epoch)["@a"]["cost_usd"] for epoch in (1, 2, None)] == pytest.approx([1, 2, 3])
