image:
  repository: gpuyard
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The file that `kube agent` and `kube scheduler` take as --cluster-config. A field that is
# commented out shows its default.
config:
  # version: 1
  # shared, whole or dra. Only the first needs more than the agent.
  mode: shared
  # How many pods may share a card.
  split_count: 10
  # How many times over a card can be booked. Nothing is swapped, and AMD's compute units are never
  # booked twice.
  # memory_scaling: 1
  # compute_scaling: 1
  # Ids or indexes of cards to leave out.
  # exclude_devices: []
  # The cards in MIG mode on which instances are made: ids, indexes, PCI addresses or all.
  # partition_devices: []
  # The six fields above, by node name, such as {big-1: {mode: whole, exclude_devices: ["7"]}}.
  # nodes: {}

  # What the webhook gives GPU pods.
  scheduler_name: gpuyard-scheduler
  # For pods that name none. docs/cluster-placement.md lists them.
  # policy: priced
  # By resource, the `filters`, `scores` and `bind` steps of docs/placement.md, and `strict`, which
  # gives only sets as tight as an idle node could. In whole-card mode a pod that would get a looser
  # one fails admission. An example is {nvidia.com/gpu: {strict: true, filters: [no-display]}}.
  # resources: {}
  # For NVIDIA containers that leave them out. A memory of 0 is all of it.
  # defaults: {count: 1, memory_mib: 0, compute_percent: 0}
  # How much of Katalyst's gpu_memory is one card, where it is no size.
  # katalyst_units_per_gpu: 100
  # Other resource names and device files, by vendor, as in docs/settings.md.
  # vendors: {}
  # `topology_labels` lists the node labels that show closeness for gangs, closest first. By default
  # they are NVIDIA's, Topograph's, GKE's and AWS's, then the zone and the region.

  # docs/kubernetes.md explains these.
  # autoscaler: {milli_requests: true, full_after_seconds: 60, keep_above: 0.49}

  # Between checks of health and use.
  # look_seconds: 5
  # How long a card must answer soundly after an Xid error, and a node is avoided after a fault.
  # recovery_seconds: 60
  # How long a pod waits on a node that cannot book its grant.
  # evict_after_seconds: 30
  # How long an agent may fail to register before its liveness check fails.
  # unregistered_seconds: 60

agent:
  # A built-in host such as dgx-h100, or a snapshot under stateFolder on each node.
  simulate: ""
  # Settings of docs/settings.md, such as {over_share: stop}.
  settings: {}
  # Where the driver's files are if not in /, such as /run/nvidia/driver under the GPU Operator.
  driverRoot: ""
  # This or cdiFolder must allow programs, for the driver's hook. On GKE's COS, move this one.
  stateFolder: /var/lib/gpuyard
  kubeletRoot: /var/lib/kubelet
  pluginFolder: /var/lib/kubelet/device-plugins
  cdiFolder: /var/run/cdi
  nodeSelector: {kubernetes.io/os: linux}
  tolerations: [{operator: Exists}]
  priorityClassName: system-node-critical
  resources:
    requests: {cpu: 10m, memory: 96Mi}

scheduler:
  # While none is ready, no GPU pod can be created.
  replicas: 2
  # Default: Kubernetes' own kube-scheduler, of the cluster's version.
  kubeSchedulerImage: ""
  # kube-scheduler may not wake a pod that asks for a share when a node joins or regains its cards,
  # so every 30 s it tries those that have waited this long. The flag for that is deprecated:
  # "" leaves it out, which means five minutes.
  retryAfter: 15s
  nodeSelector: {kubernetes.io/os: linux}
  tolerations: []
  priorityClassName: system-cluster-critical
  resources:
    requests: {cpu: 50m, memory: 128Mi}
  kubeSchedulerResources:
    requests: {cpu: 50m, memory: 128Mi}

webhook:
  # Label selectors of the namespaces and the pods that gpuyard takes over. Default: all.
  # A pod outside them escapes GPU quotas, so select only by labels that tenants cannot set.
  namespaceSelector: {}
  objectSelector: {}
  # A container that asks for no GPU gets NVIDIA_VISIBLE_DEVICES=void, unless it is privileged
  # or is in one of these namespaces or the chart's own.
  hideDevices:
    enabled: true
    exemptNamespaces: [kube-system, gpu-operator, nvidia-device-plugin]
  # RuntimeClasses that pods may name. One that the cluster lacks is made.
  runtimeClasses: [nvidia]

# Plain HTTP on each pod's address, as docs/metrics.md describes it.
metrics:
  enabled: true
  port: 9471
  # HAMi's names too: [current], [legacy] or both.
  hamiNames: []
  # For the Prometheus Operator, in place of the prometheus.io annotations.
  podMonitor: {enabled: false, labels: {}, interval: 30s}

# Further users who may write grants. HAMi's need to while it still has nodes.
grantWriters:
  - system:serviceaccount:kube-system:hami-scheduler
  - system:serviceaccount:kube-system:hami-device-plugin
