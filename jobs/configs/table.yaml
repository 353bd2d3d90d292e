kind: table
path: s3://my-bucket/rows/
target: label
test_size: 0.2
normalize: standard
