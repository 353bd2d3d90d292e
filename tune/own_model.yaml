# raydata sweep tune/own_model.yaml data.path=titanic.csv data.target=Survived
name: smoothed
data: {kind: table, path: rows.csv, target: label, normalize: standard}
model_search_space:
  smoothed:
    model_package: own_model.py
    model_class: Smoothed
    search_grid:
      smoothing: [0.0, 0.2]
      lr: 0.02
epochs: 8
gates:
  - {metric: confidence, split: test, min: 0.6}
