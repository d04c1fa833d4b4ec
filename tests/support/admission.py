"""Calling the webhooks as the API server does."""

import copy
import json

import msgspec

from gpuyard.cluster.scheduler import hiding
from gpuyard.cluster.scheduler.patches import Review
from gpuyard.cluster.scheduler.webhook import Webhook


def review(cluster, given, *, hides=False, **request):
    """Return the response of one webhook of a `Scheduling`."""
    body = {"request": {"uid": "u", "namespace": "team", "object": given, **request}}
    asked, extender = msgspec.json.decode(json.dumps(body), type=Review), cluster.extender
    if hides:
        return hiding.review(asked, extender.config, extender.view)["response"]
    webhook = vars(cluster).setdefault("webhook", Webhook(extender.config, extender.view))
    return webhook.review(asked)["response"]


def admitted(cluster, given, **options):
    """Return the pod as it would be stored. A second call must change nothing more."""
    once = _patched(given, review(cluster, given, **options))
    assert _patched(once, review(cluster, once, dryRun=True, **options)) == once
    return once


def _patched(given, response):
    assert response["allowed"], response
    found = copy.deepcopy(given)
    for patch in json.loads(response.get("patch", "[]")):
        *parents, last = (x.replace("~1", "/") for x in patch["path"].split("/")[1:])
        holder = found
        for key in parents:
            holder = holder[int(key) if isinstance(holder, list) else key]
        if patch["op"] == "remove":
            del holder[last]
        elif last == "-":
            holder.append(patch["value"])
        else:
            holder[int(last) if isinstance(holder, list) else last] = patch["value"]
    return found
