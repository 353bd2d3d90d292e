kind: relations
triples: s3://my-bucket/triples/
ratios: [0.8, 0.1, 0.1]
