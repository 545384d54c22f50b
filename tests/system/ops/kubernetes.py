"""The Kubernetes manifests' pods as processes, with what a cluster would provide around them."""

import re
import shutil
import subprocess

from ruamel.yaml import YAML

from newsreel.programs.tools import find_program
from newsreel.testing.process import answers_ok
from tests.support.site import ROOT
from tests.system.ops.containers import Container, image


def build(name):
    """The objects of one of the folders, as kustomize makes them, by kind."""
    command = [find_program("kustomize", "kustomize"), "build", ROOT / "deploy/kubernetes" / name]
    objects = {}
    for one in YAML(typ="safe").load_all(subprocess.check_output(command)):
        objects.setdefault(one["kind"], []).append(one)
    return objects


def write_secrets(folder, secrets, consumer_keys, consumer_token):
    """A folder for each Secret that the manual asks for, with the keys that it names."""
    tls = {"tls.crt": secrets.cert_file, "tls.key": secrets.key_file, "ca.crt": secrets.ca_file}
    contents = dict.fromkeys(("newsreel-tls", "newsreel-etcd-tls", "totals-tls"), tls)
    contents["newsreel-keys"] = {"keys": secrets.auth_keys_file}
    contents["totals-keys"] = {"keys": consumer_keys, "token": consumer_token}
    for name, files in contents.items():
        (folder / name).mkdir()
        for key, source in files.items():
            shutil.copy(source, folder / name / key)


def pod(folder, network, objects, number, settings):
    """`settings` replace those that the kustomization says to change."""
    [workload], [config] = objects["StatefulSet"], objects["ConfigMap"]
    spec = workload["spec"]["template"]["spec"]
    [container] = spec["containers"]
    name, namespace = f"{workload['metadata']['name']}-{number}", workload["metadata"]["namespace"]
    fields = {
        "metadata.name": name,
        "metadata.namespace": namespace,
        "spec.nodeName": f"node-{number}",
        "metadata.labels['topology.kubernetes.io/zone']": f"zone-{number}",
    }
    assert container["envFrom"][0]["configMapRef"]["name"] == config["metadata"]["name"]
    variables = config["data"] | settings

    def expand(text):
        return re.sub(r"\$\((\w+)\)", lambda match: variables[match[1]], text)

    for one in container["env"]:
        field = one.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath")
        variables[one["name"]] = fields[field] if field else expand(one["value"])
    secrets = {
        one["name"]: one["secret"]["secretName"] for one in spec["volumes"] if "secret" in one
    }
    mounts = {
        one["mountPath"]: folder / secrets.get(one["name"], f"{name}-{one['name']}")
        for one in container["volumeMounts"]
        if one["mountPath"] != "/tmp"
    }
    host = f"{name}.{workload['spec']['serviceName']}.{namespace}.svc"
    command = [expand(word) for word in container["command"]]
    variables = image("newsreel")[0] | variables
    process = Container(folder / f"{name}.log", network, host, command, variables, mounts)
    probe = container["readinessProbe"]["httpGet"]
    [port] = (one["containerPort"] for one in container["ports"] if one["name"] == probe["port"])
    process.url = process.outside(f"https://localhost:{port}")
    process.probe = lambda: answers_ok(process.outside(f"http://localhost:{port}{probe['path']}"))
    return process


def etcd(folder, network):
    """One that demands a client's certificate, where the kustomization expects it."""
    command = ["etcd", "--data-dir=/data", "--client-cert-auth", "--trusted-ca-file=/tls/ca.crt"]
    command += ["--cert-file=/tls/tls.crt", "--key-file=/tls/tls.key"]
    command += [f"--{flag}-client-urls=https://localhost:2379" for flag in ("listen", "advertise")]
    command += [
        f"--{flag}-peer-urls=http://localhost:2380" for flag in ("listen", "initial-advertise")
    ]
    command += ["--initial-cluster=default=http://localhost:2380"]
    command += ["--listen-metrics-urls=http://localhost:2381"]
    mounts = {"/data": folder / "etcd", "/tls": folder / "newsreel-etcd-tls"}
    process = Container(folder / "etcd.log", network, "etcd.etcd.svc", command, {}, mounts)
    process.probe = lambda: answers_ok(process.outside("http://localhost:2381/health"))
    return process
