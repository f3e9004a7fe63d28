import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from rolltree.episodes import Origin, Span
from rolltree.models.microbatches import plan, plan_long
from rolltree.models.tree import Row, Tree, distinct_tokens

token_rows = st.lists(
    st.lists(st.sampled_from([0, 1, 256, 70_000]), min_size=1, max_size=8), min_size=1, max_size=12
)


def prefixes(rows):
    return {tuple(row[: n + 1]) for row in rows for n in range(len(row))}


@given(token_rows)
def test_a_tree_holds_each_distinct_prefix_once(lists):
    rows = [Row.of_text(tokens) for tokens in lists]
    tree = Tree.of(rows)
    assert len(tree.packed) == distinct_tokens(rows) == len(prefixes(lists))
    for tokens, path in zip(lists, tree.paths, strict=True):
        assert tree.packed.tokens[path].tolist() == tokens
        assert tree.packed.positions[0, path].tolist() == list(range(len(tokens)))
    new = np.concatenate([branch.path[-branch.new :] for branch in tree.branches])
    assert new.tolist() == list(range(len(tree.packed)))


@given(token_rows, st.integers(1, 20), st.booleans())
def test_passes_cover_every_token_once_within_the_budget(lists, budget, shared):
    covered = [[] for _ in lists]

    def walk(work, held):
        own = prefixes([lists[i][: work.stop] for i in work.rows])
        assert work.tokens == sum(len(prefix) > work.start for prefix in own) > 0
        held += 0 if work.checkpointed else work.tokens
        assert held <= budget
        assert not work.checkpointed or max(len(lists[i]) for i in work.rows) > budget
        for i in work.rows:
            covered[i] += lists[i][work.start : work.stop]
        for child in work.children:
            walk(child, held)

    for work in plan([Row.of_text(tokens) for tokens in lists], budget, prefixes=shared):
        assert shared or not work.children
        walk(work, 0)
    assert covered == lists


@given(token_rows, st.integers(1, 20))
def test_long_rows_are_cut_into_pieces_within_the_budget(lists, budget):
    covered, works = [[] for _ in lists], plan_long([Row.of_text(x) for x in lists], budget)
    while works:
        work, *works = works
        assert 0 < work.tokens <= budget
        for i in work.rows:
            covered[i] += lists[i][work.start : work.stop]
        works = [*work.children, *works]
    assert covered == lists


@pytest.mark.parametrize("budget", [200, 600, 1024])
def test_a_long_prefix_is_computed_once_however_the_tree_is_split(budget):
    rows = [Row.of_text([7] * 450 + [n // 4] * 100 + [9 + n] * 40) for n in range(16)]
    assert sum(work.all_tokens for work in plan(rows, budget)) == distinct_tokens(rows)


def test_nothing_is_shared_from_a_different_image_on(model_folder):
    policy = tiny.load(model_folder("idefics3"))

    def row(seed):
        image = tiny.picture(seed)
        shown = Span(Origin.IMAGE, policy.chat.images.tokens(image), image=image)
        return policy.row([tiny.prompt(20, 21, 22), shown, tiny.prompt(23, 24)])

    assert row(0).tokens.tolist() == row(1).tokens.tolist()
    assert distinct_tokens([row(0), row(1)]) == 2 * len(row(0)) - 3
    assert distinct_tokens([row(0), row(0)]) == len(row(0))
