from typing import Any, Literal

from rolltree.envs import Action, Observation, Task
from rolltree.envs.grading import build_grader
from rolltree.envs.grading.graders import default_grader
from rolltree.envs.grading.live_episode import Completion, live_episode
from rolltree.envs.qa.generated import GENERATORS
from rolltree.errors import InputError

_GENERATED_ANSWER_TOKENS = 8


class Questions:
    """`generate` names the kind of task to make where there is no file."""

    reads_reasoning = True

    def __init__(
        self,
        reward: Any = None,
        system_prompt: str | None = None,
        generate: Literal["words", "shapes"] = "words",
    ) -> None:
        self.system_prompt, self._generate = system_prompt, GENERATORS[generate]
        self._grader = None if reward is None else build_grader(reward)

    async def reset(self, seed: int, task: Task | None) -> Observation:
        self._task = task or self._generate(seed)
        if self._task.answer is None and self._grader is None:
            raise InputError(
                f"{self._task.where}: no answer. Name its column with --set "
                "env.columns.answer=NAME, or give an env.reward that needs none."
            )
        self.max_new_tokens = None if task else _GENERATED_ANSWER_TOKENS
        if task:
            return Observation()
        options = self._task.columns["options"]
        return Observation(self._task.messages[0]["content"], legal_actions=options)

    async def step(self, action: Action) -> Observation:
        task = self._task
        grader = self._grader or default_grader
        completion = Completion(str(action), live_episode().completion)
        parts = await grader(task.messages, completion, task.answer, task.columns)
        return Observation(reward_breakdown=parts, terminated=True)

    async def expert(self) -> Action:
        if not (answer := self._task.answer):
            raise InputError(f"{self._task.where}: no answer to demonstrate.")
        return answer if isinstance(answer, str) else answer[0]
