# An autoscaling cluster on AWS; see docs/clusters.md. It is checked against Ray's schema, and has
# not been launched. Token authentication is left on: run `ray get-auth-token --generate` first.
cluster_name: raydata
max_workers: 24
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  head_image: rayproject/ray:2.61.0-py311-cpu
  worker_image: rayproject/ray:2.61.0-py311-cpu
  container_name: ray
  run_options: [--ulimit nofile=65536:65536]

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # it runs drivers and nothing else
    node_config:
      InstanceType: m6i.xlarge
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}
  decoders:
    min_workers: 0
    max_workers: 20
    resources: {CPU: 16}
    node_config:
      InstanceType: c6i.4xlarge
      InstanceMarketOptions: {MarketType: spot}  # a lost node changes no output
      IamInstanceProfile: &role {Name: ray-autoscaler-v1}  # the head's, which may use S3
      BlockDeviceMappings: *disk
  trainers:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 16, GPU: 1}
    docker:
      worker_image: rayproject/ray:2.61.0-py311-gpu
    node_config:
      InstanceType: g5.4xlarge
      IamInstanceProfile: *role
      BlockDeviceMappings: *disk

file_mounts: {~/raydata: .}
rsync_exclude: [.git, .venv, .venv-tf, .models, benchmarks/work, raydata-demo, runs, stores]
setup_commands:
  - pip install --constraint ~/raydata/constraints.txt "$HOME/raydata[notify]"

head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
