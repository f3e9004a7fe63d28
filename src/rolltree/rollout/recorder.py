"""Messages in, spans out: the one place where an episode is recorded and built."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from rolltree._util.logins import hide_logins
from rolltree.chat.replies import Reply, ToolSchema
from rolltree.chat.template import Chat
from rolltree.chat.transcript import Transcript
from rolltree.datasets.identity import hash_id, prompt_id, seed_id
from rolltree.envs.grading.live_episode import LiveEpisode
from rolltree.envs.hosting import EnvironmentFailed, EnvironmentTimedOut
from rolltree.episodes.record import (
    Episode,
    FinishReason,
    Message,
    Origin,
    Session,
    Span,
    TurnRecord,
)
from rolltree.rollout.completion import completion_ids
from rolltree.rollout.schedule import PromptGroup


@dataclass(eq=False)
class RecordedTurn:
    context: Transcript
    spans: tuple[Span, ...]
    message: Message
    state: str
    first_step: int
    before: "RecordedTurn | None"
    """The turn before it in its session."""
    ends_session: bool = True
    role: str = ""


class Recorder:
    """The turns of one episode as a tree, whose paths are its sessions. Ask `context` for the
    tokens to sample after, and give what was sampled to `record`.
    """

    def __init__(self, chat: Chat, tools: Sequence[ToolSchema] = ()) -> None:
        self.chat, self.tools = chat, tuple(tools)
        self.last: RecordedTurn | None = None
        self.rewards: list[Mapping[str, float]] = []
        self.roles: Mapping[str, Mapping[str, float]] = {}
        self._entries: list[RecordedTurn | Session] = []
        self._calls = 0

    def context(self, messages: Sequence[Message], memory: str | None = None) -> Transcript:
        """Where `messages` go on from the last turn, its sampled ids are kept. Where they do not,
        or the template rewrites what came before, a new session starts. Nothing is recorded yet.
        """
        if last := self.last:
            said = (*last.context.session.messages, last.message)
            if tuple(messages[: len(said)]) == said:
                longer = last.context.extend(last.spans, last.message, messages[len(said) :])
                if longer:
                    return longer
        return Transcript.start(self.chat, messages, self.tools, memory)

    def read(self, context: Transcript, turn: Sequence[Span]) -> tuple[Reply, Message]:
        """What a turn means, and the message that stands for it in the conversation."""
        reply = self.chat.read([t for span in turn for t in span.tokens], context.text, self.tools)
        return reply, reply.message(first_call_number=self._calls)

    def record(
        self,
        context: Transcript,
        spans: Sequence[Span],
        message: Message,
        state: str = "",
        follows: RecordedTurn | None = None,
    ) -> RecordedTurn:
        """`follows` is the turn that the context goes on from, if that is not the last one."""
        before = (follows or self.last) if context.continues else None
        if before and not before.ends_session:
            context, before = _as_prompt(context), None
        if before:
            before.ends_session = False
        self.last = RecordedTurn(context, tuple(spans), message, state, len(self.rewards), before)
        self._entries.append(self.last)
        self.tools = context.tools
        self._calls += len(message.get("tool_calls", ()))
        return self.last

    def record_summary(self, session: Session) -> None:
        self._entries.append(session)

    def sessions(self) -> tuple[tuple[Session, ...], tuple[TurnRecord, ...]]:
        """In the order in which they ended. Each ends with a turn of the model."""
        sessions: list[Session] = []
        records: list[TurnRecord] = []
        for last in self._entries:
            if isinstance(last, Session):
                sessions.append(last)
            elif last.ends_session:
                own, turn = [], last
                while True:
                    start = len(turn.context.session.spans)
                    place = len(sessions), start, start + len(turn.spans)
                    own.append(TurnRecord(*place, turn.first_step, turn.state, turn.role))
                    if turn.before is None:
                        break
                    turn = turn.before
                records += reversed(own)
                tools = None if last.context.tools == self.tools else last.context.tools
                sessions.append(replace(last.context.close(last.spans, last.message), tools=tools))
        return tuple(sessions), tuple(records)

    def episode(self, messages: Sequence[Message] | None, **fields: Any) -> Episode:
        """Without `messages`, the episode's are those of its last session."""
        sessions, turns = self.sessions()
        if messages is None:
            messages = sessions[-1].messages if sessions else ()
        return Episode(
            sessions=sessions,
            turns=turns,
            roles=self.roles,
            messages=tuple(messages),
            tools=self.tools,
            builtin_tools=not self.chat.template_shows_tools,
            tokenizer=self.chat.codec.fingerprint,
            step_rewards=tuple(self.rewards),
            **fields,
        )


class Rollout:
    """An episode under way. Whoever plays it, an environment's loop or an agent, fills this in."""

    def __init__(self, chat: Chat, group: PromptGroup, member: int, success_reward: float) -> None:
        self.group, self.id, self._success_reward = (
            group,
            f"{group.group_id}-{member}",
            success_reward,
        )
        self.task, self.task_id = group.task(), group.task_id()
        self.recorder, self.counts = Recorder(chat), Counter[str]()
        self.live = LiveEpisode(
            group.trainer_state, lambda: completion_ids(self.recorder.sessions()[0])
        )
        self.messages: list[Message] | None = None
        self.finish = FinishReason.TERMINATED
        self.success: bool | None = None
        """The environment's verdict. Without one, the reward decides."""
        self.unfinished = False
        """A limit or a crash ended it before the task did."""
        self.error: str | None = None
        self.left_out = False
        self.rejected = False
        """Its grader raised over the reply itself."""
        self.shared_turns = 0

    def opens_with(self, messages: list[Message]) -> None:
        self.messages = messages
        # Another environment makes another task of the same seed, so the prompt counts too.
        shown: list[Any] = [prompt_id(messages)]
        if self.group.environment and self.recorder.chat.grammar:
            shown.append(self.group.environment)  # A robot's tasks may start from the same state.
        self.task_id = self.task_id or hash_id(self.group.seed, *shown)

    def fail(self, failure: EnvironmentFailed, *, by_policy: bool) -> None:
        late = isinstance(failure, EnvironmentTimedOut)
        self.finish = FinishReason.TOOL_TIMEOUT if late else FinishReason.ERROR
        self.error, self.success = hide_logins(str(failure)), False
        self.unfinished, self.left_out = by_policy, not by_policy

    def episode(self) -> Episode:
        reward = success = None
        if not self.left_out and self.finish is not FinishReason.SKIPPED:
            reward = math.fsum(x for parts in self.recorder.rewards for x in parts.values())
            by_reward = reward >= self._success_reward - 1e-9
            success = by_reward if self.success is None else self.success
            self.counts["unfinished"] = int(self.unfinished and not success)
        return self.recorder.episode(
            self.messages,
            episode_id=self.id,
            group_id=self.group.group_id,
            environment=self.group.environment,
            seed=self.group.seed,
            task=self.task.columns if self.task else {},
            task_id=f"{self.task_id or seed_id(self.group.seed):016x}",
            reward=reward,
            success=success,
            finish_reason=self.finish,
            error=self.error,
            counts=dict(+self.counts),
            metrics={name: fmean(values) for name, values in self.live.metrics.items()},
            extras=self.live.extras,
            source="branch" if self.shared_turns else "retry" if self.group.again else "fresh",
            parent=self.group.kept.episode_id if self.group.kept and self.shared_turns else "",
            shared_turns=self.shared_turns,
        )


def _as_prompt(context: Transcript) -> Transcript:
    """The same ids, with none to train: the session that they were sampled in trains them."""
    spans = (Span(Origin.PROMPT, s.tokens) if s.written else s for s in context.session.spans)
    return replace(context, session=replace(context.session, spans=tuple(spans)))
