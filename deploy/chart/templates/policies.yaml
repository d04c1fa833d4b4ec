{{- $writers := append .Values.grantWriters (include "gpuyard.account" (list . "scheduler")) }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{- include "gpuyard.metadata" (list . "grants") | nindent 2 }}
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [pods, pods/status, pods/binding, bindings]
  matchConditions:
    - name: not-a-scheduler-of-ours
      expression: {{ printf "!(request.userInfo.username in %s)" (toJson $writers) | quote }}
  variables:
    - {name: now, expression: "object.metadata.?annotations.orValue({})"}
    - {name: before, expression: "oldObject == null ? {} : oldObject.metadata.?annotations.orValue({})"}
    - name: changed
      expression: >-
        ["gpuyard.io/grant", "hami.io/vgpu-devices-allocated", "hami.io/amd-devices-allocated",
         "hami.io/vgpu-mig-allocations", "hami.io/amd-cu-allocated"]
        .filter(key, variables.now[?key] != variables.before[?key])
  validations:
    - expression: size(variables.changed) == 0
      messageExpression: '"only gpuyard''s scheduler may write the annotation " + variables.changed[0]'
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{- include "gpuyard.metadata" (list . "own-node") | nindent 2 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes/status, pods/status]}
      - {apiGroups: [resource.k8s.io], apiVersions: ["*"], operations: [CREATE, DELETE], resources: [resourceslices]}
  matchConditions:
    - name: an-agent
      expression: request.userInfo.username == {{ include "gpuyard.account" (list . "agent") | quote }}
  variables:
    - {name: subject, expression: "object == null ? oldObject : object"}
    - name: node
      expression: >-
        request.resource.resource == "nodes" ? variables.subject.metadata.name :
        request.resource.resource == "pods" ? oldObject.spec.?nodeName.orValue("") :
        variables.subject.spec.driver == "gpu.gpuyard.io" ? variables.subject.spec.?nodeName.orValue("") : ""
  validations:
    - expression: >-
        variables.node in request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([])
      message: an agent may only write to its own node
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{- include "gpuyard.metadata" (list . "usage") | nindent 2 }}
spec:
  # A new pod's copy of it counts for nothing, since it names another UID.
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods, pods/status]}
  matchConditions:
    - name: not-an-agent
      expression: request.userInfo.username != {{ include "gpuyard.account" (list . "agent") | quote }}
  validations:
    - expression: >-
        object.metadata.?annotations[?"gpuyard.io/usage"] == oldObject.metadata.?annotations[?"gpuyard.io/usage"]
      message: only gpuyard's agent may write the annotation gpuyard.io/usage
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{- include "gpuyard.metadata" (list . "history") | nindent 2 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE, DELETE], resources: [configmaps]}
  matchConditions:
    - name: an-agent
      expression: request.userInfo.username == {{ include "gpuyard.account" (list . "agent") | quote }}
  variables:
    - {name: versions, expression: "[object, oldObject].filter(each, each != null)"}
    - {name: nodes, expression: 'request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([])'}
  validations:
    - expression: >-
        variables.versions.all(each, each.metadata.name.startsWith({{ printf "%s-agent-history-" (include "gpuyard.name" .) | quote }}))
      message: an agent may write no ConfigMap but a node's history
      reason: Forbidden
    # Any agent removes the expired history of nodes that are gone.
    - expression: >-
        object == null || variables.versions.all(each, each.metadata.?annotations[?"gpuyard.io/node"].orValue("") in variables.nodes)
      message: an agent may only write its own node's history
      reason: Forbidden
{{- range list "grants" "own-node" "usage" "history" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{- include "gpuyard.metadata" (list $ .) | nindent 2 }}
spec: {policyName: {{ include "gpuyard.name" $ }}-{{ . }}, validationActions: [Deny]}
{{- end }}
