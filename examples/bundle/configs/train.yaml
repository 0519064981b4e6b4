# A bundle's training config. Only the two `monai_gpu` targets differ from a stock one.
#
#   python -m monai.bundle run --config_file examples/bundle/configs/train.yaml

imports:
  - $import torch
device: $torch.device("cuda" if torch.cuda.is_available() else "cpu")
keys: [image, label]
data: $[dict(zip(["image", "label"], monai.data.create_test_image_2d(48, 48, rad_max=9, num_seg_classes=1))) for _ in range(16)]

preprocessing:
  _target_: Compose
  transforms:
    - {_target_: EnsureChannelFirstd, keys: "@keys", channel_dim: no_channel}
    - {_target_: RandSpatialCropd, keys: "@keys", roi_size: 32}
    - {_target_: monai_gpu.CopyToDeviced, keys: "@keys", device: "@device"}
    - {_target_: RandFlipd, keys: "@keys", prob: 0.5}
    - {_target_: RandGaussianNoised, keys: image, prob: 0.5}

dataloader:
  _target_: monai_gpu.ThreadDataLoader
  dataset: {_target_: CacheDataset, data: "@data", transform: "@preprocessing", progress: false}
  batch_size: 2
  shuffle: true
  num_workers: 1

network_def: {_target_: UNet, spatial_dims: 2, in_channels: 1, out_channels: 1, channels: [8, 16], strides: [2]}
network: $@network_def.to(@device)

trainer:
  _target_: SupervisedTrainer
  device: "@device"
  max_epochs: 3
  train_data_loader: "@dataloader"
  network: "@network"
  optimizer: {_target_: torch.optim.Adam, params: $@network.parameters(), lr: 0.02}
  loss_function: {_target_: DiceLoss, sigmoid: true}
  train_handlers:
    - _target_: StatsHandler
      tag_name: loss
      output_transform: $monai.handlers.from_engine(["loss"], first=True)

initialize:
  - $monai.utils.set_determinism(0)
run:
  - $@trainer.run()
  - $print(@dataloader.stats)
