"""Episodes played across ranks."""

from collections.abc import Awaitable, Callable, Sequence

from rolltree.episodes import Episode
from rolltree.rollout.actors import Actor
from rolltree.rollout.loop import Stage, collect
from rolltree.rollout.schedule import Job
from rolltree.training.ranks import Ranks

Groups = list[list[Episode]]


async def play_share(
    ranks: Ranks,
    stage: Stage,
    actor: Actor,
    jobs: Sequence[Job],
    done: Callable[[], None] = lambda: None,
) -> Groups:
    own = ranks.share(jobs)
    return await collect(stage, actor, own, done) if own else []


async def pooled(ranks: Ranks, share: Awaitable[Groups]) -> Groups:
    """The groups of all ranks, in the order of their jobs."""
    with ranks.together():
        own = await share
    return ranks.pool(own)
