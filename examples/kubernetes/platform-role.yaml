# What gpuyard needs to start workloads from a pod. Here the pod's namespace is `platform`.
apiVersion: v1
kind: ServiceAccount
metadata: {name: gpuyard}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: gpuyard}
rules:
  - apiGroups: [""]
    resources: [pods, pods/log, pods/exec, services, configmaps, secrets]
    verbs: [get, list, watch, create, patch, delete]
  - {apiGroups: [""], resources: [events, persistentvolumeclaims], verbs: [get, list]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get, list, create, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: gpuyard}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpuyard}
subjects: [{kind: ServiceAccount, name: gpuyard, namespace: platform}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gpuyard-platform}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list]}
  - {apiGroups: [node.k8s.io], resources: [runtimeclasses], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gpuyard-platform}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuyard-platform}
subjects: [{kind: ServiceAccount, name: gpuyard, namespace: platform}]
