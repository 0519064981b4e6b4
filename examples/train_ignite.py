"""MONAI's SupervisedTrainer, which runs on ignite.

python examples/train_ignite.py
"""

import torch
from ignite.engine import Events
from monai.engines import SupervisedTrainer
from monai.losses import DiceLoss
from monai.utils import set_determinism
from toy import make_dataset, make_network

from monai_gpu import DataLoader


def main():
    """Train for three epochs."""
    set_determinism(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    network = make_network().to(device)
    items, losses = [], []
    with DataLoader(make_dataset(), batch_size=2, shuffle=True, num_workers=1, device=device) as loader:
        trainer = SupervisedTrainer(
            device=device,
            max_epochs=3,
            train_data_loader=loader,
            network=network,
            optimizer=torch.optim.Adam(network.parameters(), 0.02),
            loss_function=DiceLoss(sigmoid=True),
            decollate=False,
        )

        @trainer.on(Events.ITERATION_COMPLETED)
        def note(engine):
            items.extend(engine.state.batch["id"].tolist())
            losses.append(engine.state.output["loss"].item())

        @trainer.on(Events.EPOCH_COMPLETED)
        def report(engine):
            print(f"epoch {engine.state.epoch - 1} loss {sum(losses) / len(losses):.3f} items {items}")
            items.clear()
            losses.clear()

        trainer.run()
    print(loader.stats)


if __name__ == "__main__":
    main()
