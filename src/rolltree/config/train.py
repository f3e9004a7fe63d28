"""`[train]`: the keys of the loop and the optimizer, joined by those of each algorithm."""

from copy import copy
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import pydantic
from pydantic import ConfigDict, Field
from pydantic.fields import FieldInfo

from rolltree._util.settings import MAY_CHANGE, NameOrCode, NameOrRows, OnlyWith, Section, changed
from rolltree._util.usercode import load_function, name_of
from rolltree.algorithms import DPO, GRPO, SFT, Algorithm, Distill
from rolltree.errors import InputError

ALGORITHMS: dict[str, type[Algorithm]] = {"grpo": GRPO, "sft": SFT, "dpo": DPO, "distill": Distill}

_WITH_WARM_UP = OnlyWith("train.sft_steps", lambda t: t.sft_steps)
_OFF_POLICY = OnlyWith("SFT, DPO or train.sft_steps", lambda t: t.sft_steps or not t.on_policy)
_WITH_EXAMPLES = OnlyWith(
    "SFT or train.sft_steps", lambda t: t.sft_steps or t.algorithm_class.source == "examples"
)
_WITH_PAIRS = OnlyWith("DPO", lambda t: t.algorithm_class.source == "pairs")
_WITH_TEACHER = OnlyWith("SFT or train.sft_steps, without train.data", lambda t: t.follows_teacher)
_NOT_DPO = OnlyWith("SFT, GRPO or distillation", lambda t: t.sft_steps or t.algorithm != "dpo")


class _LoopKeys(Section):
    """Any other key is one of a user's algorithm."""

    model_config = ConfigDict(extra="allow")

    algorithm: NameOrCode = "grpo"
    """`grpo`, `sft`, `dpo`, `distill`, or `file.py:Class`."""
    steps: Annotated[int, MAY_CHANGE] = Field(default=100, ge=1, le=10_000_000)
    """Steps in all, with those of the warm-up."""
    learning_rate: Annotated[float | None, MAY_CHANGE] = Field(default=None, ge=0)
    """AdamW's rate. By default it [follows from](algorithms.md#learning-rates) the algorithm, the
    model's weights and the step."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls to 0, by the end of any warm-up by SFT and again by the end of the run."""
    lr_warmup_steps: int = Field(default=0, ge=0)
    """The rate first rises over this many steps, and again after a warm-up by SFT."""
    weight_decay: Annotated[float, MAY_CHANGE] = Field(default=0.0, ge=0)
    """AdamW's decay."""
    adam_beta1: float = Field(default=0.7, ge=0, lt=1)
    """AdamW's momentum."""
    adam_beta2: float = Field(default=0.999, ge=0, lt=1)
    """The decay of its second moment."""
    max_grad_norm: float = Field(default=1.0, gt=0)
    """The gradient is scaled down to this norm."""
    micro_batch_tokens: Annotated[int | None, MAY_CHANGE] = Field(default=None, ge=1)
    """Distinct tokens whose activations exist at a time; [longer rows](scaling.md#one-gpu) run too.
    By default 1,024, or on a GPU what half of its free memory holds."""
    reuse_mb: Annotated[float | None, MAY_CHANGE] = Field(default=None, ge=0)
    """LoRA on a CPU: the memory in which sampling keeps its products' outputs, so that the update
    need not compute them again. By default a quarter of what the weights leave. With 0, the
    update also frees the weights' packed copy, which each step then makes again."""
    updates_per_batch: int = Field(default=1, ge=1)
    """Optimizer steps on each batch."""
    last_session_only: bool = False
    """Train on each episode's last session alone."""
    loss_mean: Annotated[Literal["token", "episode", "constant"], _NOT_DPO] = "token"
    """Weigh all tokens equally, or all episodes, or divide by a constant length as in Dr. GRPO."""
    format_weight: float = Field(default=1.0, ge=0)
    """The weight of the loss that teaches the legal actions or the reply format. At 0 the model
    goes on needing the legal actions, and is evaluated among them."""
    checkpoint_every: Annotated[int, MAY_CHANGE] = Field(default=50, ge=0)
    """Steps between checkpoints. One is also saved at the end. 0: only on a signal."""
    keep_checkpoints: Annotated[int, MAY_CHANGE] = Field(default=2, ge=1)
    """Older ones are deleted."""
    keep_best: bool = False
    """With `eval.every`: save the weights of the best evaluation as `best/`."""
    patience: Annotated[int, MAY_CHANGE] = Field(default=0, ge=0)
    """With `eval.every`: stop after this many evaluations without a new best. 0: never."""
    best_by: Literal["mean_reward", "success_rate"] = "mean_reward"
    """The score that makes an evaluation the best. The other one decides a tie."""
    parallel: Annotated[Literal["ddp", "fsdp"], MAY_CHANGE] = "ddp"
    """Under torchrun: give each rank a copy of the model, or shard its layers with FSDP2."""
    report_to: Annotated[list[Literal["tensorboard", "wandb"]], MAY_CHANGE] = Field(default=[])
    """Where the metrics also go: `tensorboard`, `wandb` or both."""

    data: Annotated[NameOrRows, _OFF_POLICY] = None
    """A run folder or a file to learn from. Without one, SFT follows the teacher."""
    teacher: Annotated[Literal["scripted", "endpoint"], _WITH_TEACHER] = "scripted"
    """Who plays the episodes: the environment's scripted policy, or `endpoint.model`."""
    batch_size: Annotated[int, _OFF_POLICY] = Field(default=8, ge=1)
    """Episodes, or pairs, for each step."""
    min_reward: Annotated[float | None, _WITH_EXAMPLES] = None
    """Leave out episodes below this reward."""
    min_margin: Annotated[float, _WITH_PAIRS] = Field(default=0.0, ge=0)
    """Leave out pairs of episodes whose rewards differ by less."""
    sft_steps: int = Field(default=0, ge=0)
    """The first steps are a warm-up by SFT: on `train.data` before GRPO or distillation, and
    otherwise on the teacher."""
    sft_learning_rate: Annotated[float | None, _WITH_WARM_UP, MAY_CHANGE] = Field(
        default=None, ge=0
    )
    """The rate in the warm-up. By default `train.learning_rate` if that is set, and else SFT's."""

    @pydantic.model_validator(mode="after")
    def _has_no_unknown_key(self) -> Self:
        for key, value in (self.model_extra or {}).items() if self.algorithm in ALGORITHMS else ():
            problem: Any = {"type": "extra_forbidden", "loc": (key,), "input": value}
            raise pydantic.ValidationError.from_exception_data("train", [problem])
        return self

    @property
    def algorithm_class(self) -> type[Algorithm]:
        found = load_function("train.algorithm", self.algorithm, ALGORITHMS)
        if not (isinstance(found, type) and issubclass(found, Algorithm)):
            raise InputError(
                f"train.algorithm: {name_of(self.algorithm)} is not a subclass of "
                "rolltree.algorithms.Algorithm."
            )
        return found

    def build_algorithm(self, **defaults: Any) -> Algorithm:
        """The algorithm with its keys. `defaults` are for those of them that are not set."""
        kind = self.algorithm_class
        own = {k: v for k, v in defaults.items() if k in kind.model_fields}
        own |= {k: getattr(self, k) for k in self.model_fields_set & kind.model_fields.keys()}
        try:
            return changed(kind, **own | (self.model_extra or {}))
        except InputError as error:
            raise InputError(f"train.{str(error).removeprefix('train.')}") from error

    @property
    def on_policy(self) -> bool:
        """The model trains on its own samples."""
        return self.algorithm_class.source == "rollouts"

    @property
    def follows_teacher(self) -> bool:
        """Some steps train on episodes that `teacher` plays."""
        if self.on_policy:
            return bool(self.sft_steps) and not self.data
        return bool(self.sft_steps) or not self.data


def _algorithm_key(name: str, field: FieldInfo) -> tuple[Any, FieldInfo]:
    readers = " or ".join(key for key, kind in ALGORITHMS.items() if name in kind.model_fields)
    mark = OnlyWith(f"train.algorithm={readers}", lambda t: name in t.algorithm_class.model_fields)
    field = copy(field)
    field.metadata = [mark, *field.metadata]
    return field.annotation, field


if TYPE_CHECKING:
    TrainConfig = _LoopKeys
else:
    TrainConfig = pydantic.create_model(
        "TrainConfig",
        __base__=_LoopKeys,
        __module__=__name__,
        **{
            name: _algorithm_key(name, field)
            for kind in ALGORITHMS.values()
            for name, field in kind.model_fields.items()
        },
    )
