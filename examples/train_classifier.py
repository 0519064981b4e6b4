"""3D classification on MONAI's `ImageDataset`. Only the import of the loader and its `device` differ from MONAI's way.

python examples/train_classifier.py

The scans are synthetic NIfTI files. Each holds a small, a middling or a large ball in noise, and that is its class.
"""

import tempfile
from pathlib import Path

import monai.transforms as mt
import nibabel
import numpy as np
import torch
from monai.data import ImageDataset
from monai.utils import set_determinism
from torch import nn

from monai_gpu import DataLoader

RADII = (4, 8, 14)  # of each class, in voxels


def write_scans(folder, count):
    """The names of the files, and their classes."""
    rng, files, classes = np.random.default_rng(0), [], [index % len(RADII) for index in range(count)]
    for index, label in enumerate(classes):
        distance = np.linalg.norm(np.indices((48, 48, 40)) - rng.uniform(16, 24, (3, 1, 1, 1)), axis=0)
        voxels = 600 * (distance < RADII[label]) + rng.normal(200, 40, distance.shape)
        files.append(str(folder / f"scan{index}.nii.gz"))
        nibabel.save(nibabel.Nifti1Image(voxels.astype(np.int16), np.eye(4)), files[-1])
    return files, classes


def make_network():
    """Three strided convolutions, their maximum, and a linear read-out."""
    layers = []
    for inputs, outputs in ((1, 8), (8, 16), (16, 16)):
        layers += [nn.Conv3d(inputs, outputs, 3, stride=2), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveMaxPool3d(1), nn.Flatten(), nn.Linear(16, len(RADII)))


def main(folder):
    """Train on 24 scans for 15 epochs, and validate on 12 others."""
    set_determinism(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    files, classes = write_scans(folder, 36)
    prepare = [mt.ScaleIntensity(), mt.EnsureChannelFirst(), mt.Resize((32, 32, 32))]
    augment = [mt.RandRotate90(0.5), mt.RandFlip(0.5), mt.RandShiftIntensity(0.02, prob=0.5)]
    training = ImageDataset(files[:24], labels=classes[:24], transform=mt.Compose([*prepare, *augment]))
    validation = ImageDataset(files[24:], labels=classes[24:], transform=mt.Compose(prepare))
    train_loader = DataLoader(
        training, batch_size=6, shuffle=True, num_workers=1, persistent_workers=True, device=device
    )
    validation_loader = DataLoader(validation, batch_size=12, device=device)

    network = make_network().to(device)
    optimizer = torch.optim.Adam(network.parameters(), 0.005)
    for epoch in range(15):
        for images, labels in train_loader:
            loss = nn.functional.cross_entropy(network(images), labels.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        with torch.no_grad():
            for images, labels in validation_loader:
                accuracy = (network(images).argmax(1) == labels.to(device)).float().mean()
        print(f"epoch {epoch} loss {loss.item():.3f} accuracy {accuracy.item():.2f}")
    print(f"images {tuple(images.shape)} on {images.device}, classes {labels.unique().tolist()}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
