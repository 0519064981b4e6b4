"""Train on rotated tiles of one enormous image: float16 layers of a scan that share one label.

python examples/huge_image.py                      # 18 layers of 14,800 x 18,400, which take 10 GB
python examples/huge_image.py --layers 2           # the same in 1.4 GB
python examples/huge_image.py --folder scroll      # mapped from files instead of held in memory
python examples/huge_image.py --layers 3 --size 1500 2000 --tile 64 --batch-size 8    # seconds on a CPU

Here the chain names its boundary, with `CopyToDeviced`, and `ThreadDataLoader` cuts it there.
The scan is synthetic: strokes of ink, which are the label, show faintly in every noisy layer.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from monai.data import Dataset
from monai.transforms import Compose
from monai.utils import set_determinism
from torch import nn

from monai_gpu import CopyToDeviced, RandRotateFlipd, RandValidCropd, ThreadDataLoader, rotation_input_size

KEYS = ("image", "label")
BAND = 400  # rows that are made at a time


def make_scan(layers, size, folder):
    """The layers and the label, as arrays in memory or as read-only maps of files in `folder`."""
    forms = {"image": (np.float16, (layers, *size)), "label": (np.uint8, (1, *size))}
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        if taken := [str(file) for key in KEYS if (file := folder / f"{key}.npy").exists()]:
            raise SystemExit(f"{taken[0]} exists already. Name a new folder.")
        scan = {key: np.lib.format.open_memmap(folder / f"{key}.npy", "w+", *form) for key, form in forms.items()}
    else:
        scan = {key: np.empty(shape, dtype) for key, (dtype, shape) in forms.items()}
    y, x = np.ogrid[:BAND, : size[1]]
    ink = np.sin(y * 2 * np.pi / 50 + 3 * np.sin(x / 40)) > 0.6
    band = (ink + np.random.default_rng(0).normal(0, 1, (layers, *ink.shape))).astype(np.float16)
    for top in range(0, size[0], BAND):
        scan["image"][:, top : top + BAND] = band[:, : size[0] - top]
        scan["label"][:, top : top + BAND] = ink[: size[0] - top]
    return {key: np.load(folder / f"{key}.npy", mmap_mode="r") for key in KEYS} if folder else scan


def main():
    """Train a small network to find the ink."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=18)
    parser.add_argument("--size", type=int, nargs=2, default=(14_800, 18_400))
    parser.add_argument("--tile", type=int, default=512)
    parser.add_argument("--batch-size", type=int, default=96)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--folder", type=Path, help="write the scan there, and map it instead of loading it")
    args = parser.parse_args()
    set_determinism(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

    tile = (args.tile, args.tile)
    chain = Compose(
        [
            CopyToDeviced(KEYS, device),  # in the loader this copies nothing yet: only the tiles will cross
            RandValidCropd(KEYS, "label", rotation_input_size(tile), threshold=1, num_samples=args.batch_size),
            RandRotateFlipd(KEYS, spatial_size=tile, flip_axes=1, mode=("bilinear", "nearest")),
        ]
    )
    # Each item is the whole scan, and gives one batch of tiles.
    dataset = Dataset([make_scan(args.layers, args.size, args.folder)] * args.steps, chain)
    loader = ThreadDataLoader(dataset, memory_format=torch.channels_last, track_meta=False, strict=True)

    network = nn.Sequential(nn.Conv2d(args.layers, 8, 4, stride=4), nn.ReLU(), nn.Conv2d(8, 1, 3, padding=1))
    network.to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(network.parameters(), 0.02)
    started = time.perf_counter()
    for step, batch in enumerate(loader):
        image, label = batch["image"], batch["label"]
        if step == 0:
            last = image.is_contiguous(memory_format=torch.channels_last)
            print(f"batch {tuple(image.shape)} {image.dtype} on {image.device}, channels last: {last}")
        loss = nn.functional.binary_cross_entropy_with_logits(network(image.float()), label[..., 2::4, 2::4].float())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step} loss {loss.item():.3f}")
    print(f"{args.steps / (time.perf_counter() - started):.2f} batches/s, training included\n{loader.stats}")


if __name__ == "__main__":
    main()
