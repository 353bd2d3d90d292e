# `user item item ...` text, such as Amazon Beauty:
#   raydata sweep tune/sequences.yaml data.data_folder=Beauty.txt
name: sasrec
data:
  kind: sequences
  data_folder: histories/
  user_id_field: user
  min_sequence_length: 5
  sequence_length: 50
  labels: next_item
  split: leave_one_out
model_search_space:
  sasrec:
    model_package: raydata.models
    model_class: SASRec
    search_grid:
      dropout: [0.3, 0.5]
      negatives: 1024
      lr: 0.002
metric: recall@10
epochs: 24
patience: 4
global_batch_size: 256
num_workers: 2
