"""One episode, from reset to its record."""

import asyncio
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from rolltree.chat.plain import append_content
from rolltree.chat.replies import Action, Reply, tool_message
from rolltree.chat.template import Chat
from rolltree.chat.transcript import Transcript
from rolltree.envs.hosting import EnvironmentFailed, EnvironmentTimedOut, HostedEnvironment
from rolltree.envs.protocol import Observation
from rolltree.envs.registry import EnvFactory
from rolltree.envs.tools import objection
from rolltree.episodes.record import Episode, FinishReason, Message
from rolltree.errors import InputError
from rolltree.rollout.actors import Actor, Situation
from rolltree.rollout.config import ContextConfig, RolloutConfig
from rolltree.rollout.prompts import cut_to, opening
from rolltree.rollout.schedule import Job, derive_seed
from rolltree.rollout.summary import summarise
from rolltree.rollout.window import History, Window

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stage:
    """All that the episodes of a run have in common."""

    factory: EnvFactory
    chat: Chat
    rollout: RolloutConfig
    context: ContextConfig
    max_tokens: int
    success_reward: float = 1.0
    condenser: Callable[[History], Any] | None = None
    summariser: tuple[Actor, Chat, int] | None = None
    """Another model that writes summaries, with its chat and the size of its window."""
    deterministic: bool = False
    watch: Callable[[Observation], None] = lambda _: None
    """Is shown each observation."""


async def collect(
    stage: Stage, actor: Actor, jobs: Sequence[Job], done: Callable[[], None] = lambda: None
) -> list[list[Episode]]:
    """Play each job's group. Every episode advances on its own."""
    episodes = [(job, member) for job in jobs for member in range(job.size)]
    played: dict[tuple[str, int], Episode] = {}

    async def work(waiting: Iterator[tuple[Job, int]]) -> None:
        for job, member in waiting:
            played[job.group_id, member] = await _Play(stage, actor, job, member).run()
            done()

    # In waves, no episode starts at a moment that depends on when another ended.
    wave = stage.rollout.max_concurrent if stage.deterministic else len(episodes)
    try:
        for start in range(0, len(episodes), wave):
            waiting = iter(episodes[start : start + wave])
            async with asyncio.TaskGroup() as workers:
                for _ in range(min(stage.rollout.max_concurrent, len(episodes))):
                    workers.create_task(work(waiting))
    except ExceptionGroup as failures:
        raise failures.exceptions[0]  # noqa: B904
    return [[played[job.group_id, member] for member in range(job.size)] for job in jobs]


class _Play:
    def __init__(self, stage: Stage, actor: Actor, job: Job, member: int) -> None:
        self.stage, self.actor, self.job = stage, actor, job
        self.id = f"{job.group_id}-{member}"
        self.task = job.task()
        self.env = HostedEnvironment(stage.factory, stage.rollout.tool_seconds)
        self.observation = Observation()
        self.window: Window | None = None
        self.messages: list[Message] = []
        self.rewards: list[Mapping[str, float]] = []
        self.counts: Counter[str] = Counter()

    async def run(self) -> Episode:
        error = None
        try:
            with self.actor.serving(self.id):
                finish = await self._play()
            if finish is not FinishReason.SKIPPED and not self.observation.done:
                self.rewards.append(await self.env.abandon())
        except EnvironmentFailed as failure:
            late = isinstance(failure, EnvironmentTimedOut)
            finish, error = FinishReason.TOOL_TIMEOUT if late else FinishReason.ERROR, str(failure)
        finally:
            try:
                await self.env.close()
            except EnvironmentFailed as failure:
                log.warning("An environment failed in %s", failure)
        return self._record(finish, error)

    async def _play(self) -> FinishReason:
        chat, limits = self.stage.chat, self.stage.rollout
        self.observation = await self.env.reset(self.job.seed, self.task)
        self.stage.watch(self.observation)
        self.messages = opening(self.env.system_prompt, self.task, self.observation.content)
        if (window := self._open_window()) is None:
            return FinishReason.SKIPPED
        while True:
            situation = Situation(
                self.id,
                window.transcript,
                self._seed("turn"),
                limits.max_new_tokens,
                self.env.expert,
                self.observation.legal_actions,
            )
            turn = await self.actor.act(situation)
            tokens = [token for span in turn for token in span.tokens]
            reply = chat.read(tokens, window.transcript.text, self.env.tools)
            message = reply.message(first_call_number=self.counts["tool_calls"])
            window.said(turn, message)
            self.messages.append(message)
            self.counts.update(turns=1, tool_calls=len(reply.calls))
            answers = await self._answer(reply, message)
            self.messages += [a for a in answers if a["content"] or not self.observation.done]

            if tokens[-1] not in chat.stop_ids:
                return FinishReason.MAX_NEW_TOKENS
            if self.observation.terminated:
                return FinishReason.TERMINATED
            if self.observation.truncated:
                return FinishReason.TRUNCATED
            if self.counts["turns"] >= limits.max_turns:
                return FinishReason.MAX_TURNS
            if not await self._go_on(window, answers):
                return FinishReason.CONTEXT_FULL

    async def _go_on(self, window: Window, answers: list[Message]) -> bool:
        if self.stage.context.history:
            return await window.answer(answers)
        shown = {"content": self.observation.content}
        # A call that was refused left the observation as it was, and the model has to hear why.
        if (last := answers[-1]["content"]) is not self.observation.content:
            shown = append_content(shown, last, "\n")
        if not (self.task or shown["content"]):
            raise EnvironmentFailed("step: there is no content, and context.history is false")
        messages = opening(self.env.system_prompt, self.task, shown["content"])
        if self.stage.rollout.long_prompts == "cut":
            whole = Transcript.start(self.stage.chat, messages, self.env.tools)
            if cut := cut_to(whole, self._prompt_limit):
                self.counts["prompt_tokens_cut"] += len(whole) - len(cut)
                messages = list(cut.session.messages)
        return window.start_over(messages)

    async def _answer(self, reply: Reply, message: Message) -> list[Message]:
        if reply.problem:
            self.counts["invalid_calls"] += 1
            return [{"role": "user", "content": reply.problem}]
        if not reply.calls:
            text = (self.env.reads_reasoning and reply.whole) or reply.text
            return [{"role": "user", "content": await self._step(text)}]
        answers = []
        for action, entry in zip(reply.calls, message["tool_calls"], strict=True):
            if self.observation.done:
                break
            if problem := objection(action, self.env.tools):
                self.counts["invalid_calls"] += 1
            answers.append(tool_message(entry, problem or await self._step(action)))
        return answers

    async def _step(self, action: Action) -> Any:
        self.observation = await self.env.step(action)
        self.stage.watch(self.observation)
        self.rewards.append(self.observation.reward_breakdown)
        self.counts["invalid_actions"] += bool(self.observation.info.get("invalid_action"))
        self.counts["tool_errors"] += bool(self.observation.info.get("tool_error"))
        return self.observation.content

    @property
    def _prompt_limit(self) -> int:
        limits = self.stage.rollout
        room = self.stage.max_tokens - limits.max_new_tokens
        # An agent with tools needs room for their results.
        cutting_for_tools = limits.long_prompts == "cut" and self.env.tools
        return min(limits.max_prompt_tokens or (room // 2 if cutting_for_tools else room), room)

    def _open_window(self) -> Window | None:
        stage, limits = self.stage, self.stage.rollout
        where = self.task.where if self.task else f"the task of seed {self.job.seed}"
        try:
            whole = Transcript.start(stage.chat, self.messages, self.env.tools)
        except InputError as error:
            raise InputError(f"{where}: {error}") from error
        room, limit = stage.max_tokens - limits.max_new_tokens, self._prompt_limit
        excess = max(0, len(whole) - limit)
        if excess and limits.long_prompts == "refuse":
            key = "rollout.max_prompt_tokens" if limit < room else "context.max_tokens"
            raise InputError(
                f"{where}: the prompt has {len(whole)} tokens, and {key} leaves it {limit}. "
                "Raise that, or set rollout.long_prompts to skip or cut."
            )
        first = None if excess and limits.long_prompts == "skip" else cut_to(whole, limit)
        if first is None:
            return None
        self.counts["prompt_tokens_cut"] = len(whole) - len(first)
        condense = None if stage.context.condenser == "last_turns" else self._condense
        self.window = Window(first, stage.context, room, condense, self.counts)
        return self.window

    async def _condense(self, history: History) -> str | None:
        stage, seed = self.stage, self._seed("summary")
        if stage.condenser:
            return await self.env.within_limit("condenser", partial(stage.condenser, history))
        writer, chat, size = stage.summariser or (self.actor, stage.chat, stage.max_tokens)
        with writer.serving(self.id) if stage.summariser else nullcontext():
            summary, session = await summarise(history, writer, chat, size, self.id, seed)
        self.counts["memories_cut"] += session.token_ids[-1] not in chat.stop_ids
        if self.window and not stage.summariser:
            self.window.sessions.append(session)
        return summary

    def _seed(self, purpose: str) -> int:
        return derive_seed(self.job.seed, self.id, purpose, self.counts["turns"])

    def _record(self, finish: FinishReason, error: str | None) -> Episode:
        reward = success = None
        if error is None and finish is not FinishReason.SKIPPED:
            reward = math.fsum(value for parts in self.rewards for value in parts.values())
            success = self.observation.success
            if success is None:
                success = reward >= self.stage.success_reward - 1e-9
        return Episode(
            episode_id=self.id,
            group_id=self.job.group_id,
            sessions=self.window.close() if self.window else (),
            reward=reward,
            finish_reason=finish,
            success=success,
            step_rewards=tuple(self.rewards),
            messages=tuple(self.messages),
            tools=self.env.tools,
            builtin_tools=not self.stage.chat.native_tools,
            task=self.task.columns if self.task else {},
            seed=self.job.seed,
            tokenizer=self.stage.chat.codec.fingerprint,
            error=error,
            counts=dict(+self.counts),
        )
