"""The plans that callers make. A plan is valid if it translates to a workload."""

from dataclasses import dataclass, field
from functools import partial

from gpuyard.compat.gpustack import envs
from gpuyard.compat.gpustack.deployer.plan_fields import (
    KubernetesResourceInjectionPolicyEnum,
    KubernetesWorkloadServiceTypeEnum,
    PlanFields,
)
from gpuyard.compat.gpustack.deployer.translation import restart_policy_of, to_workload
from gpuyard.compat.gpustack.errors import translating_errors
from gpuyard.compat.gpustack.records import checked, plain


@dataclass
class WorkloadPlan(PlanFields):
    def validate_and_default(self) -> None:
        with translating_errors():
            # A cluster takes all that an engine does, and more.
            to_workload(checked(type(self), self), "overbook", in_cluster=True)
        for container in self.containers or ():
            container.restart_policy = restart_policy_of(container)

    def to_yaml(self) -> str:
        import yaml

        return yaml.safe_dump(plain(self, sparse=True), sort_keys=False)


@dataclass
class DockerWorkloadPlan(WorkloadPlan):
    """A plan for Docker. gpuyard needs neither of its two images, and pulls neither."""

    pause_image: str = field(default_factory=partial(envs.read, "DOCKER_PAUSE_IMAGE"))
    unhealthy_restart_image: str = field(
        default_factory=partial(envs.read, "DOCKER_UNHEALTHY_RESTART_IMAGE")
    )


@dataclass
class PodmanWorkloadPlan(DockerWorkloadPlan):
    pass


@dataclass
class KubernetesWorkloadPlan(WorkloadPlan):
    domain_suffix: str = field(default_factory=partial(envs.read, "KUBERNETES_DOMAIN_SUFFIX"))
    service_type: KubernetesWorkloadServiceTypeEnum = field(
        default_factory=partial(envs.read, "KUBERNETES_SERVICE_TYPE")
    )
    resource_injection_policy: KubernetesResourceInjectionPolicyEnum | None = None
