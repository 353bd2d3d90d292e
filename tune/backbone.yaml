# Fine-tunes a pretrained image model on class folders or a labelled index. After `pip install timm`:
#   raydata sweep tune/backbone.yaml data.index_paths=videos/
name: backbone
data:
  kind: video
  index_paths: videos/
  size: [112, 112]
  clip_len: 4
  frame_spacing: segments
  augment: {random_resized_crop: true}
model_search_space:
  resnet:
    model_package: backbone.py
    model_class: Frames
    search_grid:
      backbone: resnet18.a1_in1k
      lr: [0.0003, 0.001]
transform: {function: backbone.py:jitter, strength: 0.3}
eval_transform: backbone.py:normalise
lr_schedule: cosine
warmup_epochs: 1
max_grad_norm: 1
epochs: 8
global_batch_size: 8
metric: video_accuracy
