"""Train a small network to find a particle in simulated microscope images, faster than they can be simulated.

python examples/train_particles.py
"""

import torch
from monai.transforms import RandGaussianNoise, RandScaleIntensity, RandShiftIntensity
from monai.utils import set_determinism
from torch import nn

from monai_gpu import ContinuousDataLoader

SIZE = 32  # pixels
PHOTONS = 200_000


def simulate():
    """An image that is built up photon by photon, and the particle's position from -1 to 1."""
    position = 1.4 * torch.rand(2) - 0.7
    photons = position + (0.08 + 0.08 * torch.rand(1)) * torch.randn(PHOTONS, 2)
    image = torch.histogramdd(photons, bins=[SIZE, SIZE], range=[-1.0, 1.0, -1.0, 1.0]).hist
    return (image / image.max())[None], position


def make_network():
    """Three strided convolutions and a linear read-out."""
    layers = []
    for inputs, outputs in ((1, 8), (8, 16), (16, 16)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * (SIZE // 8) ** 2, 2))


def main():
    """Train for four epochs, and test on particles that were never in the pool."""
    set_determinism(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    test_images, test_positions = (
        torch.stack(column).to(device) for column in zip(*(simulate() for _ in range(64)), strict=True)
    )
    network = make_network().to(device)
    optimizer = torch.optim.Adam(network.parameters(), 3e-3)
    # The camera is cheap to simulate, so it is drawn anew for every use. A flip would move the particle off its label.
    camera = [RandScaleIntensity(0.3, prob=1.0), RandShiftIntensity(0.1, prob=1.0), RandGaussianNoise(1.0, std=0.1)]
    with ContinuousDataLoader(
        simulate,
        batch_size=32,
        min_data_size=128,
        max_data_size=1024,
        steps_per_epoch=150,
        num_workers=1,
        device=device,
        device_transform=camera,
        track_meta=False,
    ) as loader:
        for epoch in range(4):
            for images, positions in loader:
                loss = nn.functional.mse_loss(network(images), positions)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            with torch.no_grad():
                error = (network(test_images) - test_positions).norm(dim=1).mean() * SIZE / 2
            print(f"epoch {epoch} error {error:.2f} pixels, reuse {loader.stats.reuse:.1f}")
        print(loader.stats)


if __name__ == "__main__":
    main()
