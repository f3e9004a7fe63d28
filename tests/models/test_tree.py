import numpy as np
import tiny
from hypothesis import given
from hypothesis import strategies as st

from rolltree.episodes import Origin, Span
from rolltree.models.tree import Row, Tree, distinct_tokens, split_by_budget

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


@given(token_rows, st.integers(1, 20))
def test_a_split_keeps_every_row_and_the_budget(lists, budget):
    trees = split_by_budget([Row.of_text(tokens) for tokens in lists], budget)
    assert sorted(i for tree in trees for i in tree) == list(range(len(lists)))
    for tree in trees:
        assert len(tree) == 1 or len(prefixes([lists[i] for i in tree])) <= budget


def test_nothing_is_shared_from_a_different_image_on(model_folder):
    policy = tiny.load(model_folder("idefics3"))

    def row(seed):
        image = tiny.picture(seed)
        shown = Span(Origin.IMAGE, policy.chat.images.tokens(image), image=image)
        return policy.row([tiny.prompt(20, 21, 22), shown, tiny.prompt(23, 24)])

    assert row(0).tokens.tolist() == row(1).tokens.tolist()
    assert distinct_tokens([row(0), row(1)]) == 2 * len(row(0)) - 3
    assert distinct_tokens([row(0), row(0)]) == len(row(0))
