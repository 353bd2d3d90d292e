# raydata sweep tune/graph.yaml data.root_dir=data/
name: sage
data: {kind: graph, dataset: Cora, num_parts: 2, num_neighbors: [-1, -1]}
model_search_space:
  sage:
    model_package: raydata.models
    model_class: GraphSAGE
    search_grid:
      aggregator: [mean, gcn]
      weight_decay: [5e-4, 5e-3]
      normalize: true
      lr: 0.01
search: grid
epochs: 120
global_batch_size: 140
num_workers: 2
