# Class folders or a labelled index:
#   raydata sweep tune/video.yaml data.index_paths=videos/
name: clips
data: {kind: video, index_paths: videos/, size: [36, 48], clip_len: 8}
model_search_space:
  conv3d:
    model_package: raydata.models
    model_class: ClipClassifier
    search_grid:
      lr: [0.003, 0.01]
      data.frame_skip: 2
epochs: 20
global_batch_size: 8
num_workers: 2
