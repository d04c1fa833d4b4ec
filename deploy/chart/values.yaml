image:
  repository: gpuyard
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The cluster's configuration, as docs/kubernetes.md describes it.
# The mode is shared, whole or dra. Only the first needs more than the agent.
config:
  mode: shared
  split_count: 10
  scheduler_name: gpuyard-scheduler

agent:
  # A built-in host such as dgx-h100, or a snapshot under stateFolder on each node.
  simulate: ""
  # Settings of docs/settings.md, such as {over_share: stop}.
  settings: {}
  # Where the driver's files are if not in /, such as /run/nvidia/driver.
  driverRoot: ""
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
  # kube-scheduler does not wake a pod that asks for a share when a node joins or regains its cards,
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
