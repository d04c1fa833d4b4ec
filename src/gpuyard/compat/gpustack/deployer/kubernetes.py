"""What callers import from gpustack-runtime's module of this name."""

from gpuyard.compat.gpustack.deployer.deployers import KubernetesDeployer
from gpuyard.compat.gpustack.deployer.plan_fields import KubernetesWorkloadServiceTypeEnum
from gpuyard.compat.gpustack.deployer.plans import KubernetesWorkloadPlan
from gpuyard.compat.gpustack.deployer.statuses import KubernetesWorkloadStatus

__all__ = [
    "KubernetesDeployer",
    "KubernetesWorkloadPlan",
    "KubernetesWorkloadServiceTypeEnum",
    "KubernetesWorkloadStatus",
]
