kind: graph
dataset: ogbn-products
root_dir: s3://my-bucket/graphs/
num_parts: 8
