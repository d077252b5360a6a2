"""A scheduler in a Ray actor, where SGLang itself loads no plugins."""

from support.budgeted import check_budgets_by_ids
from support.guided import check_mixed_pairs
from support.harness import serve
from support.packed import check_bulk
from support.scored import check_hidden_states, check_mixed


def test_an_actor_serves_every_feature(tiny):
    with serve(tiny, "--use-ray --skip-tokenizer-init", module="support.ray_server") as server:
        check_mixed(server, tiny, count=7, new=4)
        check_mixed_pairs(server, tiny, count=6, new=4)
        check_budgets_by_ids(server, tiny)
        check_hidden_states(server, tiny)
        check_bulk(server, tiny)
        assert "SchedulerActor pid=" in server.log()
