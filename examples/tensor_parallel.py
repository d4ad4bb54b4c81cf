"""A language model generates across several processes, each with its share of the int8 weights.

torchrun --nproc-per-node 2 examples/tensor_parallel.py [MODEL] [int8|int4]

On several machines, add torchrun's --nnodes and --rdzv-endpoint. It needs transformers 5.27.
"""

import sys
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor
from transformers.distributed.configuration_utils import DistributedConfig

import remotetensor as rt

# For heads that do not divide between the ranks: the weights are split, and attention is not.
WHOLE_HEADS = {
    **{f"model.layers.*.self_attn.{x}_proj": "colwise_gather_output" for x in "qkv"},
    "model.layers.*.self_attn.o_proj": "rowwise_split_input",
}


def bytes_held(parameter: torch.Tensor) -> int:
    local = parameter.to_local() if isinstance(parameter, DTensor) else parameter
    return (local.packed if isinstance(local, rt.QuantizedWeight) else local).nbytes


@torch.no_grad()
def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct", weights: str = "int8") -> None:
    dist.init_process_group("gloo")
    ranks = dist.get_world_size()
    heads = transformers.AutoConfig.from_pretrained(name).num_key_value_heads
    sharding = DistributedConfig(tp_size=ranks, tp_plan=WHOLE_HEADS if heads % ranks else None)
    model = rt.from_pretrained(
        name, dtype=torch.float32, weights=weights, distributed_config=sharding
    )
    held = sum(map(bytes_held, model.parameters()))
    print(f"rank {dist.get_rank()} of {ranks} holds {held / 2**20:.0f} MiB of weights\n", end="")

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    torch.manual_seed(0)  # Every rank has to sample the same tokens.
    tokens = model.generate(**inputs, max_new_tokens=16)[0, inputs["input_ids"].size(1) :]
    if dist.get_rank() == 0:
        print(tokenizer.decode(tokens, skip_special_tokens=True))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
