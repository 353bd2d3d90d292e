# One policy for three robots, co-trained with videos that have no actions:
#   raydata sweep tune/robots.yaml
# Beside this file it needs samples of a Unitree G1 (LeRobot), Bridge (RLDS) and Push-T (zarr) in
# data/robot/, and any videos in data/video/. docs/robots.md explains the keys.
name: robots
data:
  kind: mix
  sources:
    g1:
      <<: &robot
        kind: episodes
        rate: 5                       # all steps are 0.2 s apart
        offsets: {top: [-1, 0], state: [0], action: [0, 1, 2, 3, 4, 5, 6, 7]}
        pad_to: {state: 32, action: 32}
        normalize: quantile
        fit: letterbox
        cache: raw
        shape_meta: &shapes
          obs: {top: &camera {type: rgb, shape: [64, 64, 3]}, state: &state {type: low_dim, shape: [32]}}
          action: &action {shape: [32]}
      path: data/robot/lerobot_g1
      episodes: [1, 2]                # all that the sample has, so none is left for val or test
      embodiment: g1
      rename: {observation.images.cam_high: top, observation.state: state}
      relative: {action: {to: state}}   # its actions are the joints' targets
    bridge:
      <<: *robot
      path: data/robot/rlds_bridge
      episodes: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24]
      keys: [top, side, state, action]
      fps: 5
      embodiment: widowx
      rename: {observation/image_0: top, observation/image_1: side, observation/state: state}
      deltas: {action: {except: [6]}}   # its actions are changes already, but for the gripper
      offsets: {top: [-1, 0], side: [-1, 0], state: [0], action: [0, 1, 2, 3, 4, 5, 6, 7]}
      shape_meta: {obs: {top: *camera, side: *camera, state: *state}, action: *action}
    pusht:
      <<: *robot
      path: data/robot/pusht.zarr
      fps: 10
      embodiment: pusht
      rename: {img: top, "state[0:2]": state}   # the pusher's place, without the block's
      relative: {action: {to: state}}
    web:
      kind: video
      index_paths: data/video
      label_type: none
      shape_meta: *shapes
  weights: {g1: 3, bridge: 3, pusht: 3, web: 1}
  optional: [side, state]
  val_ratio: 0.2
  test_ratio: 0.2
model_search_space:
  cloning:
    model_package: raydata.models
    model_class: BehaviourCloning
    search_grid:
      lr: [0.001, 0.003]
epochs: 10
global_batch_size: 32
num_workers: 2
