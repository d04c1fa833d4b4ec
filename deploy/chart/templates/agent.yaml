{{- $agent := .Values.agent }}
{{- $self := list . "agent" }}
{{- $name := printf "%s-agent" (include "gpuyard.name" .) }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "gpuyard.namespaced" $self | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "gpuyard.metadata" $self | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods, nodes], verbs: [list, watch]}
  - {apiGroups: [""], resources: [nodes/status, pods/status], verbs: [patch]}
  # To tell a restart from leaving the node for good.
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [{{ $name }}], verbs: [get]}
  - {apiGroups: [""], resources: [events, pods/eviction], verbs: [create]}
  # In the other modes it removes the slices that an earlier one left.
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, delete]}
  {{- if include "gpuyard.hasMode" (list . "dra") }}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [watch, create]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
  {{- end }}
---
{{ include "gpuyard.binding" (list . "agent" "agent" "ClusterRole" $name) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "gpuyard.namespaced" $self | nindent 2 }}
rules:
  # For its node's history. A policy keeps it from every other ConfigMap.
  - {apiGroups: [""], resources: [configmaps], verbs: [create, update, deletecollection]}
---
{{ include "gpuyard.binding" (list . "agent" "agent" "Role" $name) }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "gpuyard.namespaced" $self | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "gpuyard.selector" $self | nindent 6 }}
  template:
    metadata:
      labels: {{- include "gpuyard.selector" $self | nindent 8 }}
      annotations:
        {{- include "gpuyard.scrapeAnnotations" . | nindent 8 }}
        checksum/config: {{ toJson .Values.config | sha256sum }}
    spec:
      {{- include "gpuyard.placing" (list . $agent) | nindent 6 }}
      serviceAccountName: {{ $name }}
      # To tell whose the processes are that the driver lists.
      hostPID: true
      terminationGracePeriodSeconds: 15
      containers:
        - name: agent
          {{- include "gpuyard.image" . | nindent 10 }}
          args:
            - kube
            - agent
            - --node=$(NODE_NAME)
            - --daemon-set={{ .Release.Namespace }}/{{ $name }}
            - --cluster-config=/etc/gpuyard/cluster.yaml
            - --health-listen=:8471
            - --host-root=/host
            - {{ print "--kubelet-root=" $agent.kubeletRoot | quote }}
            - {{ print "--plugin-folder=" $agent.pluginFolder | quote }}
            - {{ print "--cdi-folder=" $agent.cdiFolder | quote }}
            {{- include "gpuyard.metricsFlags" . | nindent 12 }}
          {{- if .Values.metrics.enabled }}
          ports: [{name: metrics, containerPort: {{ .Values.metrics.port }}}]
          {{- end }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: GPUYARD_HOME, value: {{ quote $agent.stateFolder }}}
            - {name: GPUYARD_SIMULATE, value: {{ quote $agent.simulate }}}
            {{- with $agent.driverRoot }}
            - {name: GPUYARD_SYSROOT, value: {{ print "/host" . | quote }}}
            {{- end }}
            {{- range $key, $value := $agent.settings }}
            - {name: {{ print "GPUYARD_" (upper $key) | quote }}, value: {{ quote $value }}}
            {{- end }}
          # Privileged, to open every device. The API refuses allowPrivilegeEscalation: false with it.
          securityContext: {privileged: true, runAsUser: 0, runAsGroup: 0, readOnlyRootFilesystem: true}
          resources: {{ toJson $agent.resources }}
          livenessProbe: {httpGet: {path: /healthz, port: 8471}, initialDelaySeconds: 10, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /readyz, port: 8471}, periodSeconds: 5, timeoutSeconds: 5}
          volumeMounts:
            - {name: config, mountPath: /etc/gpuyard, readOnly: true}
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            - {name: state, mountPath: {{ quote $agent.stateFolder }}}
            - {name: cdi, mountPath: {{ quote $agent.cdiFolder }}}
            - {name: plugins, mountPath: {{ quote $agent.pluginFolder }}}
            - {name: registry, mountPath: {{ print $agent.kubeletRoot "/plugins_registry" | quote }}}
            - {name: pod-resources, mountPath: {{ print $agent.kubeletRoot "/pod-resources" | quote }}, readOnly: true}
            - {name: pods, mountPath: {{ print $agent.kubeletRoot "/pods" | quote }}, readOnly: true, mountPropagation: HostToContainer}
      volumes:
        - {name: config, configMap: {name: {{ include "gpuyard.name" . }}-config}}
        - {name: host, hostPath: {path: /}}
        - {name: state, hostPath: {path: {{ quote $agent.stateFolder }}, type: DirectoryOrCreate}}
        - {name: cdi, hostPath: {path: {{ quote $agent.cdiFolder }}, type: DirectoryOrCreate}}
        - {name: plugins, hostPath: {path: {{ quote $agent.pluginFolder }}, type: Directory}}
        - {name: registry, hostPath: {path: {{ print $agent.kubeletRoot "/plugins_registry" | quote }}, type: Directory}}
        - {name: pod-resources, hostPath: {path: {{ print $agent.kubeletRoot "/pod-resources" | quote }}, type: Directory}}
        - {name: pods, hostPath: {path: {{ print $agent.kubeletRoot "/pods" | quote }}, type: Directory}}
