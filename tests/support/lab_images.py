"""The lab's image of gpuyard, with other Python code laid over it."""

import hashlib
import io
import json
import tarfile

REPOSITORY = "localhost/gpuyard"
_OCI = "application/vnd.oci.image"


def derive_image(cluster, nodes, tag, packages, base="lab"):
    """Give the nodes an image that runs the folder `packages`. They have its other layers."""

    def ctr(node, *arguments):
        return cluster.lab("exec", node, "ctr", "-n", "k8s.io", *arguments).stdout

    listed = ctr(nodes[0], "images", "ls", f"name=={REPOSITORY}:{base}").splitlines()[1]
    manifest = json.loads(ctr(nodes[0], "content", "get", listed.split()[2]))
    config = json.loads(ctr(nodes[0], "content", "get", manifest["config"]["digest"]))
    files = {"oci-layout": b'{"imageLayoutVersion": "1.0.0"}'}

    def blob(kind, data):
        digest = hashlib.sha256(data).hexdigest()
        files[f"blobs/sha256/{digest}"] = data
        return {"mediaType": f"{_OCI}.{kind}", "digest": f"sha256:{digest}", "size": len(data)}

    with tarfile.open(fileobj=(layer := io.BytesIO()), mode="w") as tar:
        tar.add(packages, "overlay")
    manifest["layers"].append(blob("layer.v1.tar", layer.getvalue()))
    config["rootfs"]["diff_ids"].append(manifest["layers"][-1]["digest"])
    config["config"]["Env"].append("PYTHONPATH=/overlay")
    manifest["config"] = blob("config.v1+json", json.dumps(config).encode())
    manifest["mediaType"] = f"{_OCI}.manifest.v1+json"
    named = {"annotations": {"io.containerd.image.name": f"{REPOSITORY}:{tag}"}}
    entry = blob("manifest.v1+json", json.dumps(manifest).encode()) | named
    files["index.json"] = json.dumps({"schemaVersion": 2, "manifests": [entry]}).encode()
    with tarfile.open(archive := cluster.folder / f"{tag}.tar", "w") as tar:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    for node in nodes:
        ctr(node, "images", "import", archive)
    archive.unlink()
