"""One fit over several processes: `torchrun --nproc-per-node 2 examples/distributed.py`. GPUs use NCCL."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from capsa_like import LaplaceWrapper, load

device = torch.device("cpu")
if torch.cuda.is_available():
    torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

torch.manual_seed(0)  # stand-ins for your data, and for the trained model that every rank loads
x = torch.randn(1001, 8)
dataset = TensorDataset(x, x[:, :3].argmax(1))
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 3)).to(device)

shard = DataLoader(dataset, batch_size=64, sampler=DistributedSampler(dataset))
wrapped = LaplaceWrapper(model).fit(shard, group=dist.group.WORLD)

if dist.get_rank() == 0:
    wrapped.save("wrapper.safetensors")
    out, alone = load("wrapper.safetensors", model).predict(x), LaplaceWrapper(model).fit(dataset).predict(x)
    torch.testing.assert_close(out.epistemic, alone.epistemic, rtol=0.01, atol=0)
    print(f"{dist.get_world_size()} ranks give what one process does: {out}")
dist.destroy_process_group()
