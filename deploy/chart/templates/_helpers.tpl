{{- define "gpuyard.name" -}}
{{- contains "gpuyard" .Release.Name | ternary .Release.Name (print .Release.Name "-gpuyard") | trunc 50 | trimSuffix "-" -}}
{{- end }}

{{/* Takes the root and a component. */}}
{{- define "gpuyard.selector" -}}
app.kubernetes.io/name: gpuyard
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "gpuyard.metadata" -}}
name: {{ include "gpuyard.name" (first .) }}-{{ last . }}
labels: {{- include "gpuyard.selector" . | nindent 2 }}
{{- end }}

{{- define "gpuyard.namespaced" -}}
{{ include "gpuyard.metadata" . }}
namespace: {{ (first .).Release.Namespace | quote }}
{{- end }}

{{- define "gpuyard.account" -}}
system:serviceaccount:{{ (first .).Release.Namespace }}:{{ include "gpuyard.name" (first .) }}-{{ last . }}
{{- end }}

{{/* Takes the root, a component, the binding's suffix, and the role's kind and name. */}}
{{- define "gpuyard.binding" -}}
{{- $root := first . -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ index . 3 }}Binding
metadata: {{- include (eq (index . 3) "Role" | ternary "gpuyard.namespaced" "gpuyard.metadata") (list $root (index . 2)) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ index . 3 }}, name: {{ last . | quote }}}
subjects:
  - kind: ServiceAccount
    name: {{ include "gpuyard.name" $root }}-{{ index . 1 }}
    namespace: {{ $root.Release.Namespace | quote }}
{{- end }}

{{- define "gpuyard.image" -}}
{{- if regexMatch ":[^/]*$" .Values.image.repository | and (not (contains "@" .Values.image.repository)) -}}
{{- fail "image.repository ends in a tag. Give that as image.tag." -}}
{{- end -}}
image: {{ printf "%s:%v" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* Takes the root and a component's values. */}}
{{- define "gpuyard.placing" -}}
imagePullSecrets: {{ toJson (first .).Values.image.pullSecrets }}
nodeSelector: {{ toJson (last .).nodeSelector }}
tolerations: {{ toJson (last .).tolerations }}
priorityClassName: {{ (last .).priorityClassName | quote }}
{{- end }}

{{/* Takes the root and a mode. Not empty if any node is in it. */}}
{{- define "gpuyard.hasMode" -}}
{{- $config := (first .).Values.config }}{{ $mode := last . -}}
{{- if eq $config.mode $mode }}yes{{ end -}}
{{- range $config.nodes }}{{ if eq (.mode | default "") $mode }}yes{{ end }}{{ end -}}
{{- end }}

{{/* By vendor, the resource that the kubelet counts unless config.vendors renames it. */}}
{{- define "gpuyard.vendors" -}}
nvidia: nvidia.com/gpu
amd: amd.com/gpu
ascend: huawei.com/npu
cambricon: cambricon.com/mlu
hygon: hygon.com/hcu
iluvatar: iluvatar.com/gpu
metax: metax-tech.com/gpu
mthreads: mthreads.com/gpu
thead: alibabacloud.com/ppu
{{- end }}

{{/* Takes the root, and settings' names with the usual suffix of each. */}}
{{- define "gpuyard.resources" -}}
{{- $given := (first .).Values.config.vendors | default dict }}{{ $suffixes := last . }}{{ $names := list -}}
{{- range $vendor, $usual := include "gpuyard.vendors" . | fromYaml -}}
  {{- range $setting, $suffix := $suffixes -}}
    {{- $names = append $names (dig $vendor $setting (print $usual $suffix) $given) -}}
  {{- end -}}
{{- end -}}
{{- join " " $names -}}
{{- end }}

{{/* What the kubelet counts, and what only gpuyard does. */}}
{{- define "gpuyard.counted" -}}
{{ include "gpuyard.resources" (list . (dict "resource" "")) }}
{{- end }}

{{- define "gpuyard.uncounted" -}}
{{ range $vendor, $_ := include "gpuyard.vendors" . | fromYaml }}gpuyard.io/{{ $vendor }}-milli {{ end -}}
{{ include "gpuyard.resources" (list . (dict "memory_resource" "mem" "memory_percent_resource" "mem-percentage" "compute_resource" "cores")) }} nvidia.com/priority resource.katalyst.kubewharf.io/gpu_memory
{{- end }}

{{/* A pattern of the other names under which the vendors' plugins offer devices. */}}
{{- define "gpuyard.aliases" -}}
^(nvidia[.]com/(gpu[.]shared$|mig-)|amd[.]com/[a-z]px_nps)
{{- end }}

{{/* A component's flags and pod annotations for metrics. Each takes the root. */}}
{{- define "gpuyard.metricsFlags" -}}
{{- if .Values.metrics.enabled -}}
- --metrics-listen=:{{ .Values.metrics.port }}
{{- range .Values.metrics.hamiNames }}
- {{ print "--hami-names=" . | quote }}
{{- end }}
{{- end }}
{{- end }}

{{- define "gpuyard.scrapeAnnotations" -}}
{{- if and .Values.metrics.enabled (not .Values.metrics.podMonitor.enabled) -}}
prometheus.io/scrape: "true"
prometheus.io/port: {{ quote .Values.metrics.port }}
{{- end }}
{{- end }}
