"""Runs in verl's environment: its dataset, workers, queue and advantages, on Ray.

Only the rollout server is ours, as verl's need a GPU. It calls `add` with a number of its choice.
"""

import json
import random
import sys
import time
from pathlib import Path

import numpy as np
import ray
import transfer_queue as tq
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf
from transformers import AutoTokenizer
from verl import DataProto
from verl.trainer.ppo.core_algos import AdvantageEstimator
from verl.trainer.ppo.v1.agent_loop_tq import AgentLoopManagerTQ
from verl.trainer.ppo.v1.utils import compute_advantage_for_multi_trajectories
from verl.utils import tensordict_utils
from verl.utils.dataset.rl_dataset import RLHFDataset, collate_fn
from verl.workers.rollout.llm_server import LLMServerClient
from verl.workers.rollout.replica import TokenOutput
from verl.workers.rollout.router import GlobalRequestLoadBalancer

folder, overrides = Path(sys.argv[1]), sys.argv[2:]
with initialize_config_module("verl.trainer.config", version_base=None):
    config = compose("ppo_trainer", overrides)
OmegaConf.resolve(config)
tokenizer = AutoTokenizer.from_pretrained(config.actor_rollout_ref.model.path)
CALLS = [tokenizer.encode(f'add {{"n": {n}}}<|im_end|>') for n in (1, 2, 9)]


@ray.remote(num_cpus=0)
class Server:
    def __init__(self):
        self.turns, self.chance = [], random.Random(0)

    def generate(self, prompt_ids, sampling_params, **_):
        ids = self.chance.choice(CALLS)
        logprobs = [-self.chance.randrange(1, 64) / 8 for _ in ids]
        self.turns.append({"context": prompt_ids, "ids": ids, "logprobs": logprobs})
        self.turns[-1]["settings"] = sampling_params
        return TokenOutput(token_ids=ids, log_probs=logprobs, extra_fields={"global_steps": 7})

    def seen(self):
        return self.turns


ray.init(num_cpus=4, include_dashboard=False, object_store_memory=10**8)
tq.init(config.transfer_queue)
server = Server.remote()
balancer = ray.remote(num_cpus=0)(GlobalRequestLoadBalancer).remote({"only": server})
manager = AgentLoopManagerTQ.create(config=config, llm_client=LLMServerClient(config, balancer))

dataset = RLHFDataset(str(folder / "rows.parquet"), tokenizer, config.data)
rows = collate_fn([dataset[i] for i in range(len(dataset))])
rows["uid"] = uids = np.array([f"row{i}" for i in range(len(dataset))], dtype=object)
batch = tensordict_utils.get_tensordict(rows)
tensordict_utils.assign_non_tensor_data(batch, "global_steps", 8)
manager.generate_sequences(batch)

tags = {}
while not all(tags.get(uid, {}).get("status") in ("finished", "failure") for uid in uids):
    time.sleep(0.2)
    tags = tq.kv_list("train").get("train", {})
keys = sorted(tags.keys() - set(uids))
fields = ["input_ids", "response_mask", "rollout_log_probs", "rm_scores"]
stored = tq.kv_batch_get(keys, "train", fields)
data = DataProto(batch=stored.to_padded_tensor())
data.batch["token_level_rewards"] = data.batch["rm_scores"]
data.non_tensor_batch["uid"] = np.array([key.split("_")[0] for key in keys], dtype=object)
data = compute_advantage_for_multi_trajectories(
    data, keys, AdvantageEstimator.GRPO, norm_adv_by_std_in_grpo=False, config=config.algorithm
)
found = {
    key: {name: stored[name][i].tolist() for name in fields}
    | {"advantage": data.batch["advantages"][i, 0].item()}
    for i, key in enumerate(keys)
}
result = {"rows": found, "tags": tags, "turns": ray.get(server.seen.remote())}
(folder / "result.json").write_text(json.dumps(result))
ray.shutdown()
