kind: mix
sources:
  lab: s3://my-bucket/stores/lab-episodes
  field: s3://my-bucket/stores/field-episodes
weights: {lab: 0.7, field: 0.3}
