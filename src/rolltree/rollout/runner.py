"""One episode of an environment, from reset to its end."""

import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from rolltree.chat.plain import append_content
from rolltree.chat.replies import Action, Reply, ToolCall, tool_message
from rolltree.chat.template import Chat
from rolltree.chat.transcript import Transcript
from rolltree.config.rollout import ContextConfig, RolloutConfig
from rolltree.envs.hosting import EnvironmentFailed, HostedEnvironment
from rolltree.envs.protocol import LearnedReward, Observation
from rolltree.envs.queueing import when_available
from rolltree.envs.registry import EnvFactory
from rolltree.envs.tools import validate_tool_call
from rolltree.episodes.record import FinishReason, Message
from rolltree.errors import InputError
from rolltree.rollout.completion import completion_message
from rolltree.rollout.faults import call_is_policys_fault, rejects_reply
from rolltree.rollout.memory import summarise
from rolltree.rollout.prompts import clip_huge, cut_to, is_huge, opening
from rolltree.rollout.recorder import Rollout
from rolltree.rollout.samplers import TurnInput, TurnSampler
from rolltree.rollout.schedule import derive_seed
from rolltree.rollout.window import History, Window

log = logging.getLogger(__name__)

DEFAULT_MAX_TURNS = 32


async def play_environment(setup: "RolloutSetup", sampler: TurnSampler, rollout: Rollout) -> None:
    await _EnvironmentLoop(setup, sampler, rollout).run()


@dataclass(frozen=True)
class RolloutSetup:
    """All that the episodes of a run have in common."""

    factory: EnvFactory
    chat: Chat
    rollout: RolloutConfig
    context: ContextConfig
    max_tokens: int
    success_reward: float = 1.0
    condenser: Callable[[History], Any] | None = None
    summariser: tuple[TurnSampler, Chat, int] | None = None
    """Another model that writes summaries, with its chat and the size of its window."""
    deterministic: bool = False
    learned_reward: LearnedReward | None = None
    watch: Callable[[Observation], None] = lambda _: None
    """Is shown each observation."""
    play: Callable[["RolloutSetup", TurnSampler, Rollout], Awaitable[None]] = play_environment
    mixture: Mapping[str, "RolloutSetup"] = field(default_factory=dict)


class _EnvironmentLoop:
    """Passes turns between a sampler and an environment, until one of them or a limit ends it."""

    def __init__(self, setup: RolloutSetup, sampler: TurnSampler, rollout: Rollout) -> None:
        self.setup, self.sampler, self.rollout = setup, sampler, rollout
        self.id, self.group, self.task = rollout.id, rollout.group, rollout.task
        self.recorder, self.counts, self.live = rollout.recorder, rollout.counts, rollout.live
        self.env = HostedEnvironment(setup.factory, setup.rollout.tool_seconds)
        self.observation = Observation()
        self.action: Action | None = None
        """The action whose step is under way."""

    async def run(self) -> None:
        rollout, rewards = self.rollout, self.recorder.rewards
        try:
            rollout.finish = await when_available(self._served)
            rollout.success = self.observation.success
            if rollout.finish is not FinishReason.SKIPPED and not self.observation.done:
                rollout.unfinished = True
                rewards.append(await self.env.abandon())
        except EnvironmentFailed as failure:
            is_call, is_reply = isinstance(self.action, ToolCall), isinstance(self.action, str)
            rollout.fail(failure, by_policy=is_call and call_is_policys_fault(failure))
            rollout.rejected = is_reply and rejects_reply(failure)
            rewards += [{}] * (rollout.unfinished or rollout.rejected)
        finally:
            try:
                await self.env.close()
            except EnvironmentFailed as failure:
                log.warning("An environment failed in %s", failure)

    async def _served(self) -> FinishReason:
        """An episode that waits for its server is outside this, so that no batch waits for it."""
        with self.sampler.keep_cache(self.id):
            return await self._play()

    async def _play(self) -> FinishReason:
        chat, limits = self.setup.chat, self.setup.rollout
        self.observation = await self.env.reset(self.group.seed, self.task)
        self.setup.watch(self.observation)
        messages = opening(self.env.system_prompt, self.task, self.observation.content)
        self.rollout.opens_with(messages)
        recorder, recorder.tools = self.recorder, self.env.tools
        max_turns = limits.max_turns or self.env.max_turns or DEFAULT_MAX_TURNS
        if (context := self._first_context(messages)) is None:
            return FinishReason.SKIPPED
        condense = None if self.setup.context.condenser == "last_turns" else self._condense
        window = Window(recorder, context, self.setup.context, self._room, condense, self.counts)
        while context is not None:
            turn = await self.sampler.act(
                TurnInput(
                    episode_id=self.id,
                    transcript=context,
                    seed=self._seed("turn"),
                    max_new_tokens=limits.reply_limit(self.env.max_new_tokens),
                    expert=self.env.expert,
                    legal_actions=self.observation.legal_actions,
                    free_tokens=self.setup.max_tokens - len(context),
                    reply_format=self.env.reply_format,
                )
            )
            reply, message = recorder.read(context, turn)
            state = derive_seed(self.observation.info.get("state_key", self.observation.content))
            recorder.record(context, turn, message, f"{state:x}")
            messages.append(message)
            self.counts.update(turns=1, tool_calls=len(reply.calls))
            self.live.completion.append(completion_message(context, turn, reply))
            answers = await self._answer(reply, message)
            self.live.completion += answers
            messages += [a for a in answers if a["content"] or not self.observation.done]

            if turn[-1].tokens[-1] not in chat.stop_ids:
                return FinishReason.MAX_NEW_TOKENS
            if self.observation.terminated:
                return FinishReason.TERMINATED
            if self.observation.truncated:
                return FinishReason.TRUNCATED
            if self.counts["turns"] >= max_turns:
                return FinishReason.MAX_TURNS
            if self.setup.context.history:
                context = await window.after([message, *answers])
            else:
                context = self._context_without_history(answers)
        return FinishReason.CONTEXT_FULL

    def _context_without_history(self, answers: list[Message]) -> Transcript | None:
        shown = {"content": self.observation.content}
        # A call that was refused left the observation as it was, and the model has to hear why.
        if (last := answers[-1]["content"]) is not self.observation.content:
            shown = append_content(shown, last, "\n")
        if not (self.task or shown["content"]):
            raise EnvironmentFailed("step: there is no content, and context.history is false")
        messages = opening(self.env.system_prompt, self.task, shown["content"])
        messages = clip_huge(messages, self._room, self.setup.chat.codec, keep_end=True)
        whole = Transcript.start(self.setup.chat, messages, self.env.tools)
        cut = self.setup.rollout.long_prompts == "cut" and cut_to(whole, self._prompt_limit)
        context = cut or whole
        self.counts["prompt_tokens_cut"] += len(whole) - len(context)
        return context if len(context) <= self._room else None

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
            if problem := validate_tool_call(action, self.env.tools):
                self.counts["invalid_calls"] += 1
            answers.append(tool_message(entry, problem or await self._step(action)))
        return answers

    async def _step(self, action: Action) -> Any:
        self.action = action
        self.observation, self.action = await self.env.step(action), None
        self.setup.watch(self.observation)
        self.recorder.rewards.append(self.observation.reward_breakdown)
        self.counts["invalid_actions"] += bool(self.observation.info.get("invalid_action"))
        self.counts["tool_errors"] += bool(self.observation.info.get("tool_error"))
        return self.observation.content

    @property
    def _room(self) -> int:
        return self.setup.max_tokens - self.setup.rollout.reply_limit(self.env.max_new_tokens)

    @property
    def _prompt_limit(self) -> int:
        limits, room = self.setup.rollout, self._room
        # An agent with tools needs room for their results.
        cutting_for_tools = limits.long_prompts == "cut" and self.env.tools
        return min(limits.max_prompt_tokens or (room // 2 if cutting_for_tools else room), room)

    def _first_context(self, messages: list[Message]) -> Transcript | None:
        limits, limit = self.setup.rollout, self._prompt_limit
        where = self.task.where if self.task else f"the task of seed {self.group.seed}"
        codec, cuts = self.setup.chat.codec, limits.long_prompts == "cut"
        whole, size = None, f"far more than {limit}"
        if huge := is_huge(messages, limit, codec):
            messages[:] = clip_huge(messages, limit, codec, keep_end=True)
        if cuts or not huge:
            try:
                whole = self.recorder.context(messages)
            except InputError as error:
                raise InputError(f"{where}: {error}") from error
            if len(whole) <= limit:
                return whole
            size = str(len(whole))
        if limits.long_prompts == "refuse":
            key = "rollout.max_prompt_tokens" if limit < self._room else "context.max_tokens"
            raise InputError(
                f"{where}: the prompt has {size} tokens, and {key} leaves it {limit}. "
                "Raise that, or set rollout.long_prompts to skip or cut."
            )
        if not (cuts and whole and (first := cut_to(whole, limit))):
            return None
        self.counts.update(prompt_tokens_cut=len(whole) - len(first), huge_prompts=huge)
        return first

    async def _condense(self, history: History) -> str | None:
        setup, seed = self.setup, self._seed("summary")
        if setup.condenser:
            return await self.env.within_limit("condenser", partial(setup.condenser, history))
        writer, chat, size = setup.summariser or (self.sampler, setup.chat, setup.max_tokens)
        with writer.keep_cache(self.id) if setup.summariser else nullcontext():
            summary, session = await summarise(history, writer, chat, size, self.id, seed)
        self.counts["memories_cut"] += session.token_ids[-1] not in chat.stop_ids
        if not setup.summariser:
            self.recorder.record_summary(session)
        return summary

    def _seed(self, purpose: str) -> int:
        return derive_seed(self.group.seed, self.id, purpose, self.counts["turns"])
