"""Adaptive sampling: how many episodes each task gets, and which tasks come back.

A step plays its new tasks in the run's order. Beside them it returns to open ones:

- A rare success is kept. It joins later groups of its task, until the model succeeds by itself.
- Some of those groups branch from one of its turns. So do groups from a best episode that failed.
- A task whose short replies all fail gets further tries in the same step.
- While many groups fail whole, a step looks at more tasks, and rehearses earlier successes.
"""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from statistics import fmean

import numpy as np

from rolltree.algorithms.advantages import group_advantages
from rolltree.algorithms.batch import Groups
from rolltree.algorithms.exploration import probability
from rolltree.episodes.record import Episode, identity
from rolltree.rollout.schedule import PromptGroup, derive_seed
from rolltree.rollout.scores import rewards_of, scored
from rolltree.rollout.tasks import TaskPlan

log = logging.getLogger(__name__)

MOST_KEPT, MOST_SOLVED = 512, 128
_RARE, _LEARNED = 0.25, 0.5
"""Shares of a group's own tries that succeed."""
_MANY_FAIL = 1 / 3
# Shorter episodes share nearly all their tokens, so a smaller group would cost no less.
_SHORT_TOKENS = 16
_FURTHER = 3


@dataclass(frozen=True)
class OpenTask:
    """A task to return to."""

    environment: str
    seed: int
    index: int
    due: int
    """The step."""
    kept: Episode
    """Its best episode."""
    visits: int = 0
    cuts: int = 0
    """A branch may start at any turn before this one but the first."""

    @property
    def priority(self) -> tuple[bool, int]:
        return not self.kept.success, self.due


@dataclass(frozen=True)
class Estimate:
    """What is known of a file's task."""

    flat: int = 0
    """The episodes in a row that earned one reward."""
    reward: float = 0.0


@dataclass(frozen=True)
class AdaptiveState:
    """All that adaptive sampling knows after a step."""

    open: Mapping[str, OpenTask] = field(default_factory=dict)
    estimates: Mapping[str, Estimate] = field(default_factory=dict)
    solved_share: float = 0.0
    """A moving mean over new tasks: the share of their groups in which all succeeded."""
    unrepeatable: tuple[str, ...] = ()
    """The parts of the mixture in which a replay has differed."""
    failed_share: float = 0.0
    """The same mean of the groups whose long episodes all failed with one reward."""
    solved: Mapping[str, Episode] = field(default_factory=dict)
    """Successes on tasks that the model also failed, in the order in which to rehearse them."""

    def prompts(
        self, drawn: Sequence[PromptGroup], plan: TaskPlan, step: int, *, revisit: bool = True
    ) -> list[PromptGroup]:
        """The groups to play: new tasks at their sizes, and then the open ones. `drawn` has the
        step's tasks, and as many spare ones.
        """
        count, full, half = len(drawn) // 2, drawn[0].size, max(drawn[0].size // 2, 2)
        is_wide = self.failed_share > _MANY_FAIL and half < full
        new = [replace(group, size=half) for group in drawn] if is_wide else drawn[:count]
        prompts = [replace(group, size=self._size(group)) for group in new]
        due = [task for task in self.open.values() if task.due <= step and revisit]
        for task in sorted(due, key=lambda task: task.priority)[:count]:
            prompts.append(
                replace(
                    drawn[0],
                    group_id=f"{step}-{len(prompts)}-again",
                    seed=task.seed,
                    size=half,
                    tasks=plan.parts[task.environment].train,
                    index=task.index,
                    environment=task.environment,
                    again=True,
                    kept=task.kept,
                    shared_turns=self._cut(task, step),
                )
            )
        return prompts

    def rehearsals(
        self, prompts: Sequence[PromptGroup], played: Groups, step: int, wanted: int
    ) -> list[list[Episode]]:
        """Replays to take the place of groups that failed whole, up to `wanted` useful groups.

        A step on one or two tasks teaches their answers to all others. Beside earlier successes,
        it teaches what sets them apart.
        """
        groups = scored(played)
        room = min(wanted - sum(not _is_flat(group) for group in groups), sum(map(_failed, groups)))
        busy = set(map(_key, prompts))
        chosen = [kept for key, kept in self.solved.items() if key not in busy][: max(room, 0)]
        numbered = enumerate(chosen, len(prompts))
        return [[_replay(kept, f"{step}-{number}-again", 0, 0)] for number, kept in numbered]

    def after(self, prompts: Sequence[PromptGroup], played: Groups, step: int) -> "AdaptiveState":
        """`played` has a group for each prompt, and then the rehearsals."""
        groups = [
            (prompt, tries)
            for prompt, group in zip(prompts, played, strict=False)
            if (tries := [e for e in group if e.reward is not None and e.source != "replay"])
        ]
        if not groups:
            return self
        new = [tries for prompt, tries in groups if not prompt.again]
        open_tasks, estimates = dict(self.open), dict(self.estimates)
        unrepeatable = set(self.unrepeatable)
        for prompt, tries in groups:
            key = _key(prompt)
            if prompt.tasks is not None and not prompt.shared_turns:
                estimates[key] = _updated(estimates.get(key, Estimate()), tries)
            if any(episode.shared_turns < prompt.shared_turns for episode in _finished(tries)):
                unrepeatable.add(prompt.environment)
            before = open_tasks.pop(key, None)
            if task := _still_open(prompt, tries, before, step):
                open_tasks[key] = task
        if unrepeatable and not self.unrepeatable:
            log.info(
                "Given the same seed and turns, an episode went another way than before. So tries "
                "will start at the beginning, and not from a good episode's turn."
            )
        # A part that cannot branch has no use for an episode that failed.
        useful = [
            (key, task)
            for key, task in open_tasks.items()
            if task.kept.success or task.environment not in unrepeatable
        ]
        solved, failed = self.solved_share, self.failed_share
        if new:
            solved = 0.7 * solved + 0.3 * fmean(all(e.success for e in tries) for tries in new)
            failed = 0.5 * failed + 0.5 * fmean(_failed(tries) and _long(tries) for tries in new)
        rehearsed = {group[0].parent for group in played[len(prompts) :]}
        return AdaptiveState(
            open=dict(sorted(useful, key=lambda item: item[1].priority)[:MOST_KEPT]),
            estimates=estimates,
            solved_share=solved,
            unrepeatable=tuple(sorted(unrepeatable)),
            failed_share=failed,
            solved=self._solved_after(groups, rehearsed),
        )

    def _solved_after(
        self, groups: Sequence[tuple[PromptGroup, Sequence[Episode]]], rehearsed: set[str]
    ) -> dict[str, Episode]:
        """New successes come first, and those just rehearsed last."""
        found: dict[str, Episode] = {}
        earlier = dict(sorted(self.solved.items(), key=lambda x: x[1].episode_id in rehearsed))
        for prompt, tries in groups:
            key, best = _key(prompt), _best(tries)
            if key in earlier and _was_luck(earlier[key], tries):
                del earlier[key]
            elif best.success and not (_is_flat(tries) or best.roles):
                found[key] = _best([best, earlier.pop(key, best)])
        return dict(islice((found | earlier).items(), MOST_SOLVED))

    def _size(self, group: PromptGroup) -> int:
        """After n equal rewards, m more episodes show another with a chance of m / (n + m)."""
        size = group.size
        if known := self.estimates.get(_key(group)):
            return min(size, max(2, round(size * size / (size + known.flat))))
        return min(size, max(4, size // 2, round(size * (1 - self.solved_share))))

    def _cut(self, task: OpenTask, step: int) -> int:
        """The turn to branch at: one that the model is likely to take otherwise. Every other visit
        to a success starts at the beginning, which shows whether the model has learned it.
        """
        kept = task.kept
        if task.cuts < 2 or task.environment in self.unrepeatable:
            return 0
        if kept.success and task.visits % 2 == 0:
            return 0
        turns = [turn for _, turn in kept.turn_spans(1)][: task.cuts - 1]
        doubt = np.array([1.01 - min(probability(turn), 1) for turn in turns])
        random = np.random.default_rng(derive_seed(task.seed, step))
        return 1 + int(random.choice(len(doubt), p=doubt / doubt.sum()))


def further_tries(prompts: Sequence[PromptGroup], played: Groups, step: int) -> list[PromptGroup]:
    """Where a new task's short replies all failed, look further at once: its prompt is cached, so
    more cost little. They are a group of their own, or they would flatter the step's score.
    """
    new = [(p, group) for p, group in zip(prompts, played, strict=True) if not p.again]
    stuck = [
        prompt
        for prompt, group in new
        for tries in scored([group])
        if _failed(tries) and not _long(tries) and all(len(e.turns) == 1 for e in tries)
    ]
    return [
        replace(prompt, group_id=f"{step}-{number}-again", size=_FURTHER * prompt.size, again=True)
        for number, prompt in enumerate(stuck[: len(new) // 2], len(prompts))
    ]


def with_replay(prompt: PromptGroup, tries: Sequence[Episode]) -> list[Episode]:
    """A group with a copy of the episode that was kept for its task."""
    if not (prompt.kept and rewards_of(tries)):
        return list(tries)
    shared_turns = min(episode.shared_turns for episode in tries if episode.reward is not None)
    return [*tries, _replay(prompt.kept, prompt.group_id, len(tries), shared_turns)]


def _replay(kept: Episode, group_id: str, member: int, shared_turns: int) -> Episode:
    return replace(
        kept,
        episode_id=f"{group_id}-{member}",
        group_id=group_id,
        source="replay",
        parent=kept.episode_id,
        shared_turns=shared_turns,
    )


def _still_open(
    prompt: PromptGroup, tries: Sequence[Episode], task: OpenTask | None, step: int
) -> OpenTask | None:
    best, share = _best(tries), fmean(bool(episode.success) for episode in tries)
    improved = OpenTask(
        prompt.environment, prompt.seed, prompt.index, step + 1, best, cuts=len(best.turns)
    )
    can_branch = len(best.turns) > 1 and "unfinished" not in best.counts
    if task is None:
        is_open = share <= _RARE if best.success else can_branch and not _is_flat(tries)
        return improved if is_open else None
    kept = task.kept
    if share >= _LEARNED and not prompt.shared_turns:
        return None
    if not kept.success:
        is_better = best.success or (can_branch and _gain(best, kept) > 0)
        return improved if is_better else None
    if _was_luck(kept, tries):
        return None
    if prompt.shared_turns and (share >= _LEARNED or _is_flat([*tries, kept])):
        task = replace(task, cuts=prompt.shared_turns)
    if best.success and (_gain(best, kept) > 0 or not (_gain(best, kept) or prompt.shared_turns)):
        task = replace(improved, visits=task.visits)
    # Ever longer waits bound the cost of a success that the model cannot learn.
    return replace(task, visits=task.visits + 1, due=step + 2 ** (task.visits // 3))


def _best(group: Sequence[Episode]) -> Episode:
    return max(group, key=lambda e: (bool(e.success), e.reward, -e.trained_tokens))


def _was_luck(success: Episode, tries: Sequence[Episode]) -> bool:
    same = (e for e in tries if e.seed == success.seed and _said(e) == _said(success))
    return any(not episode.success for episode in same)


def _failed(group: Sequence[Episode]) -> bool:
    return _is_flat(group) and not any(episode.success for episode in group)


def _long(group: Sequence[Episode]) -> bool:
    return fmean(episode.trained_tokens for episode in group) > _SHORT_TOKENS


def _key(group: PromptGroup) -> str:
    return f"{group.environment}/{group.seed if group.tasks is None else group.index}"


def _updated(estimate: Estimate, tries: Sequence[Episode]) -> Estimate:
    if not _is_flat(tries):
        return Estimate()
    reward = rewards_of(tries)[0]
    # The model changes, so older episodes count for half.
    return Estimate(len(tries) + estimate.flat // 2 * (reward == estimate.reward), reward)


def _is_flat(group: Sequence[Episode]) -> bool:
    """The roles of a game may earn differently, while their sum is the same."""
    has_roles = any(any(episode.roles.values()) for episode in group)
    parts = {repr(sorted(episode.reward_parts.items())) for episode in group if has_roles}
    return len(parts) < 2 and not group_advantages(rewards_of(group)).any()


def _gain(episode: Episode, over: Episode) -> float:
    return float(group_advantages(rewards_of([episode, over]))[0])


def _finished(group: Iterable[Episode]) -> list[Episode]:
    return [episode for episode in group if not episode.error]


def _said(episode: Episode) -> list[int]:
    return [identity(turn) for _, turn in episode.turn_spans()]
