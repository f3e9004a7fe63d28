"""From a config key that does not exist to the one that was meant."""

import difflib
from collections.abc import Collection

# Our keys, with the last part of what TRL, transformers, peft and verl call them.
_OTHERS_NAMES = {
    "model.name": "model_name_or_path model_name model_id path",
    "model.lora_rank": "r rank lora_r",
    "model.lora_alpha": "alpha",
    "model.dtype": "torch_dtype model_dtype",
    "model.compute_dtype": "bf16 fp16 mixed_precision",
    "model.quantize": "load_in_4bit quantization_config bnb_4bit_quant_type qlora",
    "model.template_options": "chat_template_kwargs apply_chat_template_kwargs enable_thinking",
    "model.chat_template": "chat_template_path custom_chat_template",
    "env.name": "environment_factory",
    "env.data": "dataset dataset_name train_dataset train_files",
    "env.eval_data": "eval_dataset val_files",
    "env.reward": "reward_funcs reward_weights custom_reward_function",
    "rollout.group_size": "n num_generations",
    "rollout.groups_per_step": "train_batch_size generation_batch_size",
    "rollout.max_extra_groups": "filter_groups max_num_gen_batches dynamic_sampling",
    "rollout.max_new_tokens": "max_completion_length max_response_length response_length",
    "rollout.max_prompt_tokens": "max_prompt_length prompt_length",
    "rollout.max_turns": "max_tool_calling_iterations max_assistant_turns",
    "rollout.long_prompts": "filter_overlong_prompts truncation truncation_mode",
    "rollout.cache_mb": "gpu_memory_utilization vllm_gpu_memory_utilization",
    "context.max_tokens": "max_length max_seq_length max_model_len",
    "train.loss": "loss_type loss_mode policy_loss importance_sampling_level",
    "train.advantage": "adv_estimator",
    "train.discount": "gamma",
    "train.turn_weight": "step_advantage_w",
    "train.teacher_model": "teacher_model_name_or_path",
    "train.steps": "max_steps total_training_steps num_train_epochs total_epochs epochs",
    "train.learning_rate": "lr",
    "train.schedule": "lr_scheduler_type lr_scheduler warmup_style",
    "train.lr_warmup_steps": "warmup_steps warmup_ratio lr_warmup_steps_ratio",
    "train.max_grad_norm": "grad_clip clip_grad",
    "train.micro_batch_tokens": "per_device_train_batch_size gradient_accumulation_steps "
    "ppo_micro_batch_size_per_gpu ppo_max_token_len_per_gpu gradient_checkpointing",
    "train.updates_per_batch": "num_iterations ppo_epochs",
    "train.checkpoint_every": "save_steps save_freq",
    "train.keep_checkpoints": "save_total_limit max_actor_ckpt_to_keep",
    "train.report_to": "logger",
    "train.clip_low": "epsilon clip_ratio clip_ratio_low",
    "train.clip_high": "epsilon_high clip_ratio_high",
    "train.scale_rewards": "norm_adv_by_std_in_grpo",
    "train.kl": "kl_coef kl_loss_coef",
    "train.entropy_bonus": "entropy_coef entropy_coeff",
    "train.loss_mean": "loss_agg_mode loss_type",
    "train.importance_cap": "vllm_importance_sampling_clip_max rollout_is_threshold",
    "eval.samples": "num_generations_eval",
    "vllm.urls": "use_vllm vllm_server_base_url vllm_server_host",
    "vllm.colocate": "vllm_mode vllm_enable_sleep_mode",
    "deterministic": "full_determinism",
}


def meant(key: str, known: Collection[str]) -> str:
    """A sentence that names the key, with a space before it. Nothing, where it would be a guess."""
    table, _, name = key.rpartition(".")
    found = [ours for ours, theirs in _OTHERS_NAMES.items() if name in theirs.split()]
    names = {other.rpartition(".")[2] for other in known}
    for close in () if found else difflib.get_close_matches(name, names, n=1, cutoff=0.75):
        found = [other for other in known if other.rpartition(".")[2] == close]
    if len(found) > 1 and table:
        tables = difflib.get_close_matches(table, [k.partition(".")[0] for k in found], n=1)
        found = [other for other in found if other.startswith(tuple(tables))] or found
    return f" Did you mean {' or '.join(found)}?" if found else ""
