"""An extender that picks a node and binds, on the same server and client as gpuyard's."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor

from msgspec import Struct
from starlette.applications import Starlette

from gpuyard.clients.kube.credentials import connect
from gpuyard.clients.kube.objects import pod_path
from gpuyard.cluster.scheduler.extender import BindArgs
from gpuyard.cluster.scheduler.server import route, run, server_for
from gpuyard.system.serving import listen


class Offered(Struct, rename="pascal"):
    node_names: list[str]


def bind(args):
    binding = {"metadata": {"name": args.pod_name}, "target": {"name": args.node}}
    api.call("POST", f"{pod_path(args.pod_namespace, args.pod_name)}/binding", binding)
    return {}


api, opened = connect(), listen(sys.argv[1], "address")
binders = ThreadPoolExecutor(16)
routes = [
    route("/filter", Offered, lambda args: {"NodeNames": [random.choice(args.node_names)]}),
    route("/bind", BindArgs, lambda args: binders.submit(bind, args)),
]
print("ready", file=sys.stderr, flush=True)
run([(server_for(Starlette(routes=routes)), opened)])
