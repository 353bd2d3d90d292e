# Triples in one file, or a folder of train, valid and test files such as UMLS:
#   raydata sweep tune/relations.yaml data.triples=UMLS/
name: links
data: {kind: relations, triples: triples/, reverse: true}
model_search_space:
  relational:
    model_package: raydata.models
    model_class: RelationalModel
    search_grid:
      decoder: [distmult, bilinear, dedicom]
      lr: 0.01
epochs: 12
global_batch_size: 512
num_workers: 2
