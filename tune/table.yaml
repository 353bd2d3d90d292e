# raydata sweep tune/table.yaml data.path=titanic.csv data.target=Survived
name: mlp
data: {kind: table, path: rows.csv, target: label, normalize: standard}
model_search_space:
  mlp:
    model_package: raydata.models
    model_class: MLP
    search_grid:
      hidden: [32, 128]
      dropout: {uniform: {start: 0.0, end: 0.4}}
      lr: {loguniform: {start: 1e-3, end: 3e-2}}
search: optuna
num_trials: 8
epochs: 20
num_workers: 2
