# A Ray cluster on EC2, launched through Tidemill's node provider: `ray up cluster.yaml`.
# To update a cluster that is running, add --no-restart.
# This machine needs tidemill[ray]. The provider brings Ray and Tidemill to the nodes.
cluster_name: example
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: external
  module: tidemill.integrations.ray.NodeProvider
  region: us-east-1
  keep_stopped_minutes: 60        # stopped workers are reused for this long, and then terminated

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    max_workers: 0
    resources: {CPU: 0}           # keeps tasks off the head
    node_config:
      InstanceType: m6a.large
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 50, VolumeType: gp3, Encrypted: true}}
  worker:
    min_workers: 0
    max_workers: 8
    resources: {}                 # filled in from the instance type
    node_config:
      InstanceType: c6a.xlarge
      BlockDeviceMappings: *disk
      InstanceMarketOptions: {MarketType: spot}
      FallbackInstanceTypes: [c6i.xlarge, m6a.xlarge]
      FallbackToOnDemand: true

file_mounts: {}
cluster_synced_files: []
initialization_commands: []
setup_commands:
  - pip install numpy
head_setup_commands: []
worker_setup_commands: []
head_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
