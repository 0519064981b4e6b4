"""Lightning, which rebuilds the loader to add a distributed sampler and chooses each rank's device late.

python examples/train_lightning.py --devices 2
"""

import argparse

import lightning
import torch
from monai.losses import DiceLoss
from toy import make_dataset, make_network

from monai_gpu import DataLoader


class Segmenter(lightning.LightningModule):
    """An ordinary module: its batches are on the device before Lightning would move them."""

    def __init__(self):
        super().__init__()
        self.network, self.criterion = make_network(), DiceLoss(sigmoid=True)
        self.items, self.losses = [], []

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)

    def training_step(self, batch):
        loss = self.criterion(self.network(batch["image"]), batch["label"])
        self.items += batch["id"].tolist()
        self.losses.append(loss.item())
        return loss

    def on_train_epoch_end(self):
        loss = sum(self.losses) / len(self.losses)
        print(f"rank {self.global_rank} epoch {self.current_epoch} loss {loss:.3f} items {self.items}\n", end="")
        self.items, self.losses = [], []


def main():
    """Train for three epochs."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--devices", type=int, default=1)
    devices = parser.parse_args().devices
    # With no index, "cuda" is the GPU that is current when an epoch starts, and so each rank's own.
    device = "cuda" if torch.cuda.device_count() >= devices else "cpu"

    lightning.seed_everything(0)
    loader = DataLoader(make_dataset(), batch_size=2, shuffle=True, num_workers=1, device=device)
    trainer = lightning.Trainer(accelerator=device, devices=devices, max_epochs=3, barebones=True)
    trainer.fit(Segmenter(), loader)


if __name__ == "__main__":
    main()
