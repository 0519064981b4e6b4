"""A transform of your own, made as fast as the fused ones: a CT window whose level and width are drawn at random.

python examples/custom_transform.py
"""

import monai.transforms as mt
import torch
from monai.data import Dataset

from monai_gpu import DataLoader, extend


class RandWindowd(mt.RandomizableTransform, mt.MapTransform):
    """Map a window of Hounsfield units to the range from 0 to 1: a random one, or else the usual one for the liver."""

    def __init__(self, keys, prob=0.5, levels=(20, 100), widths=(130, 300)):
        mt.MapTransform.__init__(self, keys)
        mt.RandomizableTransform.__init__(self, prob)
        self.levels, self.widths = levels, widths

    def draw_window(self, size=None):
        self.randomize(None)
        if not self._do_transform:
            return 60.0, 160.0
        return self.R.uniform(*self.levels), self.R.uniform(*self.widths)

    def __call__(self, data):
        level, width = self.draw_window()
        return data | {key: ((data[key] - level) / width + 0.5).clamp(0, 1) for key in self.key_iterator(data)}


@extend.lowering(RandWindowd)
def window(transform, images):
    for image, (level, width) in images.draw(transform.draw_window):  # arrays, with a number for each sample
        image.subtract(level).divide(width).add(0.5).clamp(0, 1)


def main():
    scans = [{"image": torch.randint(-1000, 1000, (1, 64, 64, 48), dtype=torch.int16)} for _ in range(8)]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    extend.assert_same(RandWindowd("image"), scans[:3], device)

    chain = mt.Compose([mt.RandSpatialCropd("image", 32), RandWindowd("image"), mt.RandFlipd("image", 0.5)])
    loader = DataLoader(Dataset(scans, chain), batch_size=4, device=device)
    print(loader.explain())
    for batch in loader:
        image = batch["image"]
        print(f"{tuple(image.shape)} on {image.device}, from {image.min():.1f} to {image.max():.1f}")


if __name__ == "__main__":
    main()
