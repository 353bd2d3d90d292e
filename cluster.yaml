# An autoscaling cluster on AWS. docs/clusters.md gives the steps that come before `ray up`.
# It is checked against Ray's schema, and has not been launched.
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
      # Ray's default image has Ubuntu 18.04, and a driver too old for CUDA 13.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      # From jobs/aws-roles.yaml. Ray's default role may not give a role to the workers.
      IamInstanceProfile: {Name: raydata-head}
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}
  decoders:
    min_workers: 0
    max_workers: 20
    resources: {CPU: 16}
    node_config:
      InstanceType: c6i.4xlarge
      InstanceMarketOptions: {MarketType: spot}  # a lost node changes no output
      ImageId: *image
      IamInstanceProfile: &role {Name: raydata-worker}
      BlockDeviceMappings: *disk
  trainers:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 16, GPU: 1}
    docker:
      worker_image: rayproject/ray:2.61.0-py311-gpu
    node_config:
      InstanceType: g5.4xlarge
      ImageId: *image
      IamInstanceProfile: *role
      BlockDeviceMappings: *disk

file_mounts: {~/raydata: .}
rsync_exclude: [.git, ".venv*", .models, benchmarks/work, raydata-demo, runs, stores]
setup_commands:
  # The autoscaler needs boto3, and the image's own does not work with the pinned urllib3.
  - pip install --constraint ~/raydata/constraints.txt "$HOME/raydata[notify]" boto3

head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
