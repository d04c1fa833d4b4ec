"""A second device plugin for nvidia.com/gpu, with the ids that it is given. Run it on a node."""

import sys

from gpuyard.cluster.agent.plugin import Plugin
from gpuyard.cluster.agent.wire import message
from gpuyard.hardware.vendors import VENDORS


class Silent:
    def prefer(self, resource, available, must_include, size):
        return sorted(available)[:size]

    def pre_start(self, resource, ids):
        pass

    def wake(self):
        pass


class Other(Plugin):
    def _allocate(self, request):
        return message("Allocations", containers=[{} for _ in request.containers])


path = "/var/lib/kubelet/device-plugins/other.sock"
plugin = Other(VENDORS["nvidia"], "nvidia.com/gpu", path, Silent())
ids = sys.argv[1:] or [f"GPU-foreign-{at}" for at in range(3)]
plugin.offer([(name, True, None) for name in ids])
plugin.keep_registered()
