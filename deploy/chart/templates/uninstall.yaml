{{- /* These exist only during `helm uninstall`, before the agents lose their rights. */}}
{{- $self := list . "uninstall" }}
{{- $prefix := include "gpuyard.name" . }}
{{- $hook := `{helm.sh/hook: pre-delete, helm.sh/hook-delete-policy: "before-hook-creation,hook-succeeded"}` }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "gpuyard.namespaced" $self | nindent 2 }}
  annotations: {{ $hook }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "gpuyard.metadata" $self | nindent 2 }}
  annotations: {{ $hook }}
rules:
  - {apiGroups: [""], resources: [nodes, resourcequotas], verbs: [list]}
  - {apiGroups: [""], resources: [nodes/status, resourcequotas/status], verbs: [patch]}
  - apiGroups: [apps, coordination.k8s.io, admissionregistration.k8s.io]
    resources: [daemonsets, deployments, leases, mutatingwebhookconfigurations]
    resourceNames: [{{ $prefix }}-agent, {{ $prefix }}-scheduler, {{ $prefix }}-webhook]
    verbs: [get, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "gpuyard.metadata" $self | nindent 2 }}
  annotations: {{ $hook }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $prefix }}-uninstall}
subjects: [{kind: ServiceAccount, name: {{ $prefix }}-uninstall, namespace: {{ quote .Release.Namespace }}}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "gpuyard.namespaced" $self | nindent 2 }}
  annotations: {{ $hook }}
rules: [{apiGroups: [""], resources: [configmaps], verbs: [deletecollection]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "gpuyard.namespaced" $self | nindent 2 }}
  annotations: {{ $hook }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $prefix }}-uninstall}
subjects: [{kind: ServiceAccount, name: {{ $prefix }}-uninstall, namespace: {{ quote .Release.Namespace }}}]
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "gpuyard.namespaced" $self | nindent 2 }}
  annotations: {{ $hook | fromYaml | merge (dict "helm.sh/hook-weight" "1") | toJson }}
spec:
  backoffLimit: 2
  template:
    spec:
      {{- include "gpuyard.placing" (list . .Values.scheduler) | nindent 6 }}
      serviceAccountName: {{ $prefix }}-uninstall
      restartPolicy: Never
      securityContext:
        {runAsNonRoot: true, runAsUser: 65532, runAsGroup: 65532, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: uninstall
          {{- include "gpuyard.image" . | nindent 10 }}
          args: [kube, uninstall, {{ quote .Release.Namespace }}, {{ quote $prefix }}]
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
