"""Which rank trains on which rows."""

from collections import defaultdict
from collections.abc import Sequence

from rolltree.episodes.record import Session
from rolltree.models.policy import Policy
from rolltree.models.tree import distinct_tokens
from rolltree.rollout.scores import Groups


def deal(policy: Policy, groups: Groups, sessions: Sequence[Session], ranks: int) -> list[int]:
    """The rank of each session. A group stays whole, as its rows share their prefixes.

    The groups with the most distinct tokens go first, each to the rank that has the fewest.
    """
    owners = [0] * len(sessions)
    if ranks == 1:
        return owners
    group_of = {id(s): i for i, group in enumerate(groups) for e in group for s in e.sessions}
    members = defaultdict(list)
    for index, session in enumerate(sessions):
        members[group_of[id(session)]].append(index)
    sizes = {
        group: distinct_tokens([policy.row(sessions[i].spans) for i in indices])
        for group, indices in members.items()
    }
    loads = [0] * ranks
    for group in sorted(sizes, key=lambda group: -sizes[group]):
        rank = loads.index(min(loads))
        loads[rank] += sizes[group]
        for index in members[group]:
            owners[index] = rank
    return owners
