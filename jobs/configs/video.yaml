kind: video
index_paths: s3://my-bucket/kinetics/train.csv
val_ratio: 0.05
size: [180, 320]
clip_len: 16
