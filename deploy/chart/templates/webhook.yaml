{{- if include "gpuyard.hasMode" (list . "shared") }}
{{- $self := list . "webhook" }}
{{- $webhook := .Values.webhook }}
{{- $name := printf "%s-webhook" (include "gpuyard.name" .) }}
{{- $resources := print (include "gpuyard.counted" .) " " (include "gpuyard.uncounted" .) | splitList " " | toJson }}
{{- $containers := `(object.spec.?containers.orValue([]) + object.spec.?initContainers.orValue([]))` }}
# The scheduler fills it in, and gives the webhooks its certificate.
apiVersion: v1
kind: Secret
metadata: {{- include "gpuyard.namespaced" (list . "webhook-tls") | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "gpuyard.namespaced" $self | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ $name }}-tls], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "gpuyard.metadata" $self | nindent 2 }}
rules:
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [{{ $name }}]
    verbs: [get, patch]
  {{- with $webhook.runtimeClasses }}
  - {apiGroups: [node.k8s.io], resources: [runtimeclasses], resourceNames: {{ toJson . }}, verbs: [get, create, patch]}
  {{- end }}
{{- range list "Role" "ClusterRole" }}
---
{{ include "gpuyard.binding" (list $ "scheduler" "webhook" . $name) }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata: {{- include "gpuyard.namespaced" $self | nindent 2 }}
spec:
  selector: {{- include "gpuyard.selector" (list . "scheduler") | nindent 4 }}
  ports: [{name: webhook, port: 443, targetPort: webhook}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "gpuyard.namespaced" (list . "scheduler") | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "gpuyard.selector" (list . "scheduler") | nindent 6 }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {{- include "gpuyard.metadata" $self | nindent 2 }}
webhooks:
  - name: pods.gpuyard.io
    admissionReviewVersions: [v1]
    sideEffects: None
    reinvocationPolicy: IfNeeded
    # Only pods that ask for a GPU are sent, and one that passed unseen would get whole cards.
    failurePolicy: Fail
    timeoutSeconds: 10
    clientConfig:
      service: {name: {{ $name }}, namespace: {{ quote .Release.Namespace }}, path: /mutate}
    rules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}]
    namespaceSelector: {{ toJson $webhook.namespaceSelector }}
    objectSelector: {{ toJson $webhook.objectSelector }}
    matchConditions:
      - name: asks-for-a-gpu-or-is-in-a-gang
        expression: >-
          {{ $containers }}.exists(c,
            c.?resources.?limits.orValue({}).exists(name,
              (name in {{ $resources }} || name.matches("{{ include "gpuyard.aliases" . }}")) &&
              c.resources.limits[name] != "0")) ||
          "gpuyard.io/gang" in object.metadata.?annotations.orValue({}) ||
          ["pod-group.scheduling.sigs.k8s.io/name", "pod-group.scheduling.x-k8s.io/name"]
            .exists(key, key in object.metadata.?labels.orValue({}))
  # A pod of `gpuyard run --array` gets its task.
  - name: tasks.gpuyard.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    timeoutSeconds: 10
    clientConfig:
      service: {name: {{ $name }}, namespace: {{ quote .Release.Namespace }}, path: /task}
    rules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}]
    objectSelector: {matchExpressions: [{key: gpuyard.io/job, operator: Exists}]}
  {{- /* While the webhook is down, a pod that shows its intent is refused, and any other passes. */}}
  {{- range $policy := $webhook.hideDevices.enabled | ternary (list "Fail" "Ignore") list }}
  - name: {{ lower $policy }}.hide.gpuyard.io
    admissionReviewVersions: [v1]
    sideEffects: None
    reinvocationPolicy: IfNeeded
    failurePolicy: {{ $policy }}
    timeoutSeconds: 3
    clientConfig:
      service: {name: {{ $name }}, namespace: {{ quote $.Release.Namespace }}, path: /hide}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/ephemeralcontainers]}
    namespaceSelector:
      matchExpressions:
        - key: kubernetes.io/metadata.name
          operator: NotIn
          values: {{ append $webhook.hideDevices.exemptNamespaces $.Release.Namespace | uniq | toJson }}
    matchConditions:
      - name: by-intent
        expression: >-
          {{ eq $policy "Fail" }} == (object.spec.?runtimeClassName.orValue("") == "nvidia" ||
            ({{ $containers }} + object.spec.?ephemeralContainers.orValue([])).exists(c,
              c.?env.orValue([]).exists(v,
                v.name == "NVIDIA_VISIBLE_DEVICES" && v.?value.orValue("") != "void")))
  {{- end }}
{{- end }}
