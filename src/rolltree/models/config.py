from typing import Annotated, Any, Literal

from pydantic import Field

from rolltree._util.settings import MAY_CHANGE, Section

SCRATCH = "scratch"
"""As `model.name`, for a robot: a small model from random weights."""
QUANTIZATION_RECORD = "base_quantization.json"
"""In an adapter that was trained on weights in 4 bits: transformers' `BitsAndBytesConfig`."""

Dtype = Literal["auto", "float32", "bfloat16", "float16"]


class ModelConfig(Section):
    name: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A hub id or a folder: a whole model, or a LoRA adapter such as a run's `model/`."""
    lora_rank: int = Field(default=8, ge=0, le=4096)
    """The rank of LoRA. 0 trains all weights. An adapter keeps its own."""
    lora_alpha: float | None = Field(default=None, gt=0)
    """LoRA's scale times its rank. Twice the rank by default."""
    lora_modules: list[str] = Field(default=[])
    """The linear layers that get LoRA, by the ends of their names, such as `q_proj`. All by
    default."""
    lora_experts: bool = False
    """Give the experts of a mixture of experts LoRA too."""
    device: Annotated[str, MAY_CHANGE] = "auto"
    """`auto` takes CUDA, then MPS, then the CPU."""
    dtype: Dtype = "auto"
    """How weights are stored. `auto` is `compute_dtype` under LoRA, and float32 without."""
    compute_dtype: Annotated[Dtype, MAY_CHANGE] = "auto"
    """What matrix products run in. `auto` is `dtype` if that is set, and else
    [the quickest](training.md#precision) that loses nothing."""
    quantize: Literal["nf4"] | None = None
    """`nf4` holds the frozen linear layers in 4 bits, as in QLoRA. It needs `rolltree[nf4]`."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""
    chat_template: str | None = None
    """A Jinja file to use in place of the model's template."""
    template_options: dict[str, Any] = Field(default={})
    """Variables for the template, such as `enable_thinking`."""
    tool_format: Literal["portable", "native", "hermes", "builtin"] = "portable"
    """`portable` and `native` are the model's own format where it has one. Otherwise `portable` is
    `hermes`, which other servers read, and `native` is `builtin`, the shortest."""
    response_template: str | None = None
    """A JSON file with a transformers response template, by which the model's turns are read."""
    image_options: dict[str, Any] = Field(default={})
    """Settings of the image processor, such as `do_image_splitting`."""
    train_vision: bool = False
    """Train the vision tower too."""
