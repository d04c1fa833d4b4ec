{{- if include "gpuyard.hasMode" (list . "shared") }}
{{- $scheduler := .Values.scheduler }}
{{- $self := list . "scheduler" }}
{{- $name := printf "%s-scheduler" (include "gpuyard.name" .) }}
{{- $version := regexFind "^v[0-9]+\\.[0-9]+\\.[0-9]+" .Capabilities.KubeVersion.Version }}
{{- $confined := `{allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}` }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "gpuyard.namespaced" $self | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "gpuyard.metadata" $self | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [resourcequotas], verbs: [list, watch]}
  - {apiGroups: [""], resources: [resourcequotas/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  # To lift the quota's scheduling gate. The policy below keeps it from changing images.
  - {apiGroups: [""], resources: [pods], verbs: [patch]}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{- include "gpuyard.metadata" (list . "quota-gate") | nindent 2 }}
spec:
  matchConstraints:
    resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods]}]
  variables:
    - {name: ours, expression: {{ printf "request.userInfo.username == %q" (include "gpuyard.account" $self) | quote }}}
    - name: lifts
      expression: >-
        oldObject.spec.?schedulingGates.orValue([]).exists(gate, gate.name == "gpuyard.io/quota") &&
        !object.spec.?schedulingGates.orValue([]).exists(gate, gate.name == "gpuyard.io/quota")
  validations:
    - expression: variables.ours || !variables.lifts
      message: only gpuyard's scheduler may lift the gate gpuyard.io/quota
      reason: Forbidden
    - expression: >-
        !variables.ours || (object.spec.containers == oldObject.spec.containers &&
        object.spec.?initContainers == oldObject.spec.?initContainers)
      message: gpuyard's scheduler may not change a pod's containers
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{- include "gpuyard.metadata" (list . "quota-gate") | nindent 2 }}
spec: {policyName: {{ include "gpuyard.name" . }}-quota-gate, validationActions: [Deny]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "gpuyard.namespaced" $self | nindent 2 }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ $name }}], verbs: [get, update]}
---
{{ include "gpuyard.binding" (list . "scheduler" "scheduler" "Role" $name) }}
---
{{ include "gpuyard.binding" (list . "scheduler" "scheduler" "ClusterRole" $name) }}
---
{{ include "gpuyard.binding" (list . "scheduler" "kube-scheduler" "ClusterRole" "system:kube-scheduler") }}
---
{{ include "gpuyard.binding" (list . "scheduler" "volumes" "ClusterRole" "system:volume-scheduler") }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "gpuyard.namespaced" $self | nindent 2 }}
spec:
  replicas: {{ $scheduler.replicas }}
  selector:
    matchLabels: {{- include "gpuyard.selector" $self | nindent 6 }}
  template:
    metadata:
      labels: {{- include "gpuyard.selector" $self | nindent 8 }}
      annotations:
        {{- include "gpuyard.scrapeAnnotations" . | nindent 8 }}
        checksum/config: {{ include (print .Template.BasePath "/config.yaml") . | sha256sum }}
    spec:
      {{- include "gpuyard.placing" (list . $scheduler) | nindent 6 }}
      serviceAccountName: {{ $name }}
      securityContext:
        {runAsNonRoot: true, runAsUser: 65532, runAsGroup: 65532, seccompProfile: {type: RuntimeDefault}}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "gpuyard.selector" $self | nindent 14 }}
      containers:
        - name: extender
          {{- include "gpuyard.image" . | nindent 10 }}
          args:
            - kube
            - scheduler
            - --listen=127.0.0.1:8470
            - --cluster-config=/etc/gpuyard/cluster.yaml
            - --lease={{ .Release.Namespace }}/{{ $name }}
            - --webhook-listen=:9443
            - --webhook-service={{ .Release.Namespace }}/{{ include "gpuyard.name" . }}-webhook
            {{- range .Values.webhook.runtimeClasses }}
            - {{ print "--runtime-class=" . | quote }}
            {{- end }}
            {{- include "gpuyard.metricsFlags" . | nindent 12 }}
          ports:
            - {name: webhook, containerPort: 9443}
            {{- if .Values.metrics.enabled }}
            - {name: metrics, containerPort: {{ .Values.metrics.port }}}
            {{- end }}
          securityContext: {{ $confined }}
          resources: {{ toJson $scheduler.resources }}
          livenessProbe: {httpGet: {path: /healthz, port: webhook, scheme: HTTPS}, initialDelaySeconds: 10, timeoutSeconds: 10}
          readinessProbe: {httpGet: {path: /readyz, port: webhook, scheme: HTTPS}, periodSeconds: 2, timeoutSeconds: 5}
          volumeMounts:
            - {name: config, mountPath: /etc/gpuyard, readOnly: true}
            - {name: tmp, mountPath: /tmp}
        - name: kube-scheduler
          image: {{ $scheduler.kubeSchedulerImage | default (print "registry.k8s.io/kube-scheduler:" $version) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command:
            - kube-scheduler
            - --config=/etc/gpuyard/kube-scheduler.yaml
            - --authentication-skip-lookup
            {{- with $scheduler.retryAfter }}
            - --pod-max-in-unschedulable-pods-duration={{ . }}
            {{- end }}
          securityContext: {{ $confined }}
          resources: {{ toJson $scheduler.kubeSchedulerResources }}
          livenessProbe: {httpGet: {path: /livez, port: 10259, scheme: HTTPS}, initialDelaySeconds: 10, timeoutSeconds: 10}
          volumeMounts: [{name: config, mountPath: /etc/gpuyard, readOnly: true}]
      volumes:
        - {name: config, configMap: {name: {{ include "gpuyard.name" . }}-config}}
        - {name: tmp, emptyDir: {medium: Memory}}
{{- end }}
