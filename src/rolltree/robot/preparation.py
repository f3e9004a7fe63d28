"""What comes before a robot run's first step: demonstrations, a tokenizer, and a model for both."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from cachetools import LRUCache, cached

from rolltree.actions import fit_tokenizer
from rolltree.actions.chunks import Ints
from rolltree.chat.transcript import Transcript
from rolltree.config import Config
from rolltree.config.robot import RobotConfig
from rolltree.datasets.splits import seeded
from rolltree.episodes.record import Episode, FinishReason, Image, Origin, Session, Span
from rolltree.errors import InputError
from rolltree.models.config import SCRATCH, ModelConfig
from rolltree.progress import Progress
from rolltree.robot.codec import FILE, RobotChat, RobotCodec, StateBins, own_positions_for
from rolltree.robot.collecting import as_recorded, by_weight, collect, joined
from rolltree.robot.demonstrations import Demonstrations
from rolltree.robot.scratch import save_scratch_model
from rolltree.robot.vocabulary import add_robot_tokens
from rolltree.rollout.prompts import opening
from rolltree.rollout.setup import prepare_setup
from rolltree.runs.examples import Examples

_MAX_STATE_TOKENS = 100_000
_KEPT_EXAMPLE_BYTES = 256 << 20
_BYTES_BESIDE_IMAGES = 1500
_CALIBRATION_MOMENTS = 500


def prepare_robot(
    config: Config, model: ModelConfig, run: Path, progress: Progress
) -> tuple[ModelConfig, Examples | None]:
    """The model to train, which has action tokens, and the examples for its SFT."""
    robot, start = config.robot, run / "start"
    if start.exists():
        model = model.model_copy(update={"name": str(start)})
    saved = Path(model.name, FILE)
    codec = RobotCodec.load(saved) if model.name != SCRATCH and saved.is_file() else None
    has_sft = config.train.follows_teacher
    if codec and not has_sft:
        return model, None

    prepare_setup(config)  # A fault in the last part must not wait for the others' demonstrations.
    horizon = (codec and codec.chunks.time_horizon) or robot.horizon
    parts = collect(config, horizon, progress)
    parts, fingerprint = as_recorded(parts, run / "demonstrations.sha256")
    demos = joined(list(parts.values()))
    if codec is None:
        progress.begin("Fitting the action tokenizer")
        codec = _fit(demos, robot)
        if model.name == SCRATCH:
            save_scratch_model(start, codec, robot, config.seed, _some_frames(demos))
        else:
            add_robot_tokens(model, codec, start, config.seed)
        model = model.model_copy(update={"name": str(start), "chat_template": None})
    _check_length(demos, codec, config.rollout.reply_limit())
    weights = [part.weight for part in config.environments.values()]
    order = by_weight([len(own.moments) for own in parts.values()], weights)
    return model, _examples(demos, order, codec, fingerprint) if has_sft else None


def _check_length(demos: Demonstrations, codec: RobotCodec, most: int) -> None:
    some = demos.moments[:: 1 + len(demos.moments) // 200]
    longest = 1 + max(map(len, codec.chunks.encode([moment.chunk for moment in some])))
    if longest > most:
        raise InputError(f"rollout.max_new_tokens is {most}, and a chunk takes {longest} tokens.")


def _fit(demos: Demonstrations, robot: RobotConfig) -> RobotCodec:
    first, states = demos.moments[0], None
    if first.state is not None:
        columns = robot.state_columns or demos.columns or range(len(first.state))
        if outside := [c for c in columns if not 0 <= c < len(first.state)]:
            raise InputError(f"robot.state_columns: no column {outside[0]} of {len(first.state)}.")
        values = np.array([*(moment.state for moment in demos.moments), *demos.other_states])
        states = StateBins.fit(values, sorted(set(columns)), robot.state_bins)
        if not 0 < len(states.columns) * states.bins <= _MAX_STATE_TOKENS:
            raise InputError(
                f"robot.state_columns: {len(states.columns)} columns change, and their bins must "
                f"make 1 to {_MAX_STATE_TOKENS:,} tokens. For pixels, set env.observe=camera."
            )
    # The chunks overlap, so one array of them would be many times the recording's actions.
    chunks = [moment.chunk for moment in demos.moments]
    own = {"phrases": {"target_rmse"}, "bins": set()}.get(robot.method, {"scale"})
    try:
        settings = robot.model_dump(include={"vocab_size", *own}, exclude_none=True)
        tokenizer = fit_tokenizer(chunks, robot.method, **settings)
    except InputError as error:
        raise InputError(f"[robot]: {error}") from error
    tasks = list(dict.fromkeys(moment.task for moment in demos.moments))
    return RobotCodec(
        chunks=tokenizer,
        states=states,
        cameras={name: [*image.pixels().size[::-1]] for name, image in first.images().items()},
        low=demos.low.tolist(),
        high=demos.high.tolist(),
        tasks=tasks,
        joints=list(demos.joints),
        state_name=demos.state_name,
        own_positions=own_positions_for(tokenizer),
    )


def _some_frames(demos: Demonstrations) -> Iterator[Image]:
    for index in seeded(0).permutation(len(demos.moments))[:_CALIBRATION_MOMENTS].tolist():
        yield from demos.moments[index].images().values()


def _bytes_of(example: Episode) -> int:
    images = (span.image for session in example.sessions for span in session.spans)
    return _BYTES_BESIDE_IMAGES + sum(len(image.png) for image in images if image)


def _examples(demos: Demonstrations, order: Ints, codec: RobotCodec, fingerprint: str) -> Examples:
    @cached(LRUCache(_KEPT_EXAMPLE_BYTES, _bytes_of))
    def example(index: int, chat: RobotChat) -> Episode:
        moment, name = demos.moments[index], f"moment-{index}"
        prompt = opening(moment.task, None, codec.show(moment.state, moment.frame))
        reply = Span(Origin.DEMONSTRATED, chat.grammar.turn(moment.chunk))
        session = Session((*Transcript.start(chat, prompt).session.spans, reply))
        ending, tokenizer = FinishReason.TERMINATED, chat.codec.fingerprint
        return Episode(name, name, (session,), None, ending, tokenizer=tokenizer)

    def read(indices: Sequence[int], chat: Any) -> list[list[Episode]]:
        return [[example(int(order[index]), chat)] for index in indices]

    return Examples(len(order), fingerprint, read)
