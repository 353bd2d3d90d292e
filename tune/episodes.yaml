# Behaviour cloning on LeRobot, robomimic, zarr or RLDS episodes:
#   raydata sweep tune/episodes.yaml data.path=raydata-demo/episodes
# Where the actions have another key, such as robomimic's `actions`, change it in `offsets`.
name: policy
data:
  kind: episodes
  path: episodes/
  offsets: {action: [0, 1, 2, 3]}
  size: [48, 48]
  normalize: mean_std
  cache: raw
model_search_space:
  cloning:
    model_package: raydata.models
    model_class: BehaviourCloning
    search_grid:
      lr: [0.001, 0.003]
epochs: 10
global_batch_size: 32
num_workers: 2
