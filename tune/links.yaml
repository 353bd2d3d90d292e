# raydata sweep tune/links.yaml data.edges.0.path=ml-latest-small/ratings.csv
name: links
data:
  kind: graph
  edges:
    - path: ratings.csv
      type: [user, rates, movie]
      source_column: userId
      target_column: movieId
      drop_columns: [rating, timestamp]
      add_reverse: true
  seed_type: [user, rates, movie]
  val_ratio: 0.1
  test_ratio: 0.1
  num_neighbors: [10, 10]
  num_negatives: 4
  num_eval_negatives: 100
model_search_space:
  sage:
    model_package: raydata.models
    model_class: GraphSAGE
    search_grid:
      hidden: [32, 64]
      dropout: 0
      lr: 0.01
search: grid
metric: mrr
epochs: 10
global_batch_size: 2048
