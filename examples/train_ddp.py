"""Data-parallel training, on one GPU per rank or else on the CPU.

torchrun --standalone --nproc-per-node 2 examples/train_ddp.py
"""

import os

import torch
import torch.distributed as dist
from monai.data import DistributedSampler
from monai.losses import DiceLoss
from monai.utils import set_determinism
from torch.nn.parallel import DistributedDataParallel
from toy import make_dataset, make_network

from monai_gpu import DataLoader


def train(device):
    """Train for three epochs."""
    set_determinism(0)  # the same on every rank: the loader mixes the rank into its seeds

    dataset = make_dataset()
    sampler = DistributedSampler(dataset)
    network = DistributedDataParallel(make_network().to(device))
    criterion, optimizer = DiceLoss(sigmoid=True), torch.optim.Adam(network.parameters(), 0.02)
    loader = DataLoader(dataset, batch_size=2, sampler=sampler, num_workers=1, device=device)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        items, losses = [], []
        for batch in loader:
            loss = criterion(network(batch["image"]), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            items += batch["id"].tolist()
            losses.append(loss.item())
        print(f"rank {dist.get_rank()} epoch {epoch} loss {sum(losses) / len(losses):.3f} items {items}\n", end="")


def main():
    """Join the other ranks, train, and leave."""
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(device)  # the network must go before the group: torch can deadlock if it is the group's last owner
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
