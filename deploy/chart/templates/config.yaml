apiVersion: v1
kind: ConfigMap
metadata: {{- include "gpuyard.namespaced" (list . "config") | nindent 2 }}
data:
  cluster.yaml: | {{- toPrettyJson .Values.config | nindent 4 }}
  kube-scheduler.yaml: |
    apiVersion: kubescheduler.config.k8s.io/v1
    kind: KubeSchedulerConfiguration
    # An extender is called only by the kube-scheduler beside it, so this elects both.
    leaderElection:
      leaderElect: true
      resourceName: {{ include "gpuyard.name" . }}-scheduler
      resourceNamespace: {{ .Release.Namespace | quote }}
    clientConnection: {qps: 200, burst: 400}
    # The policy can only choose among the nodes that it is offered.
    percentageOfNodesToScore: 100
    profiles:
      - schedulerName: {{ .Values.config.scheduler_name | quote }}
        # A pod's preferences keep their usual proportions, and outweigh the extender's policy,
        # which outweighs the other scores.
        plugins:
          score:
            enabled:
              - {name: TaintToleration, weight: 3000}
              - {name: NodeAffinity, weight: 2000}
              - {name: InterPodAffinity, weight: 2000}
              - {name: PodTopologySpread, weight: 2000}
        pluginConfig:
          # No spreading that the pod has not asked for.
          - {name: PodTopologySpread, args: {defaultingType: List}}
          - name: NodeResourcesFit
            args:
              ignoredResources: {{ include "gpuyard.uncounted" . | splitList " " | toJson }}
    # It has no managedResources, since it must see a gang's members that ask for no device.
    extenders:
      - urlPrefix: http://127.0.0.1:8470
        filterVerb: filter
        prioritizeVerb: prioritize
        weight: 10
        bindVerb: bind
        preemptVerb: preempt
        nodeCacheCapable: true
        # A member's bind call lasts until its whole gang can be bound.
        httpTimeout: 5m
