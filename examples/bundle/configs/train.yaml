# A training config, laid out as the model zoo's are. Only `_target_` and `device` of the training loader differ from a
# stock one.
#
#   python -m monai.bundle run --config_file examples/bundle/configs/train.yaml
#   monai-gpu check examples/bundle

imports:
  - $import torch
device: $torch.device("cuda" if torch.cuda.is_available() else "cpu")
keys: [image, label]
data: $[dict(zip(["image", "label"], monai.data.create_test_image_2d(48, 48, rad_max=9, num_seg_classes=1))) for _ in range(20)]

network_def: {_target_: UNet, spatial_dims: 2, in_channels: 1, out_channels: 1, channels: [8, 16], strides: [2]}
network: $@network_def.to(@device)

train:
  deterministic_transforms:
    - {_target_: EnsureChannelFirstd, keys: "@keys", channel_dim: no_channel}
    - {_target_: ScaleIntensityd, keys: image}
  random_transforms:
    - {_target_: RandSpatialCropd, keys: "@keys", roi_size: 32}
    - {_target_: RandFlipd, keys: "@keys", prob: 0.5}
    - {_target_: RandGaussianNoised, keys: image, prob: 0.5}
  preprocessing:
    _target_: Compose
    transforms: $@train#deterministic_transforms + @train#random_transforms
  dataset: {_target_: CacheDataset, data: "$@data[:16]", transform: "@train#preprocessing", progress: false}
  dataloader:
    _target_: monai_gpu.DataLoader
    device: "@device"
    dataset: "@train#dataset"
    batch_size: 2
    shuffle: true
    num_workers: 1
  trainer:
    _target_: SupervisedTrainer
    device: "@device"
    max_epochs: 3
    train_data_loader: "@train#dataloader"
    network: "@network"
    optimizer: {_target_: torch.optim.Adam, params: $@network.parameters(), lr: 0.02}
    loss_function: {_target_: DiceLoss, sigmoid: true}
    train_handlers:
      - {_target_: ValidationHandler, validator: "@validate#evaluator", epoch_level: true, interval: 3}
      - _target_: StatsHandler
        tag_name: loss
        output_transform: $monai.handlers.from_engine(["loss"], first=True)

validate:
  preprocessing: {_target_: Compose, transforms: "%train#deterministic_transforms"}
  dataset: {_target_: CacheDataset, data: "$@data[16:]", transform: "@validate#preprocessing", progress: false}
  dataloader: {_target_: DataLoader, dataset: "@validate#dataset", batch_size: 1}
  evaluator:
    _target_: SupervisedEvaluator
    device: "@device"
    val_data_loader: "@validate#dataloader"
    network: "@network"
    postprocessing: {_target_: AsDiscreted, keys: pred, threshold: 0}
    key_val_metric:
      val_mean_dice:
        _target_: MeanDice
        output_transform: $monai.handlers.from_engine(["pred", "label"])
    val_handlers:
      - {_target_: StatsHandler, iteration_log: false}

initialize:
  - $monai.utils.set_determinism(0)
run:
  - $@train#trainer.run()
  - $print(@train#dataloader.stats)
