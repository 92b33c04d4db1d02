"""The image and the Kubernetes example in launch/. No test has a runtime or a cluster for them."""

import re
import shlex

import kubernetes_validate
import yaml

from fiar.tools.commands import build
from tests.distributed import jobs

CONTAINERFILE = jobs.ROOT / "launch/Containerfile"
DOMAIN, *CORE_OBJECTS = yaml.safe_load_all((jobs.ROOT / "launch/kubernetes.yaml").read_text())
OLDEST_KUBERNETES = "1.32"


def build_options():
    text = CONTAINERFILE.read_text()
    defaults = dict(re.findall(r"^ARG (\w+)=(.*)", text, re.MULTILINE))
    (line,) = re.findall(r"^RUN fiar build (.*)", text, re.MULTILINE)
    words = shlex.split(re.sub(r"\$(\w+)", lambda match: defaults[match[1]], line))
    return build.command.make_context("build", words).params


def test_the_containerfile_is_hadolint_clean():
    jobs.run(["hadolint", CONTAINERFILE], jobs.environment())


def test_the_core_objects_fit_kubernetes_schemas():
    for manifest in CORE_OBJECTS:
        kubernetes_validate.validate(manifest, OLDEST_KUBERNETES, strict=True)


def test_the_pods_form_one_server_of_the_size_that_the_image_is_built_for():
    names, _, pods = CORE_OBJECTS
    pod = pods["spec"]["template"]["spec"]
    (container,), (claim,) = pod["containers"], pod["resourceClaims"]
    _, hosts, gpus, _ = container["command"]
    assert pods["spec"]["serviceName"] == names["metadata"]["name"]
    assert hosts.split(",") == [
        f"{pods['metadata']['name']}-{index}.{names['metadata']['name']}"
        for index in range(pods["spec"]["replicas"])
    ]
    assert int(gpus) == container["resources"]["limits"]["nvidia.com/gpu"]
    assert int(gpus) * pods["spec"]["replicas"] in build_options()["tp"]
    template = DOMAIN["spec"]["channel"]["resourceClaimTemplate"]
    assert claim["resourceClaimTemplateName"] == template["name"]
    assert container["resources"]["claims"] == [{"name": claim["name"]}]
