kind: episodes
path: s3://my-bucket/lerobot/pick-and-place
offsets: {action: [0, 1, 2, 3, 4, 5, 6, 7]}
size: [224, 224]
normalize: mean_std
val_ratio: 0.05
