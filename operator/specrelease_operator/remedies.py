"""The setting to change, for what a cluster says when it refuses or starves a pod."""

import re

from specrelease_api.release import ReleaseSpec

_POD = "spec.template.spec"
_RESOURCES = "{resources}"
_REMEDIES = {
    "exceeded quota": f"raise the quota, or lower {_RESOURCES}",
    r"must specify|usage per (Container|Pod)|limit to request ratio|OOMKilled": f"set {_RESOURCES}",
    "violates PodSecurity|security context constraint|runAsNonRoot": (
        f"change what it names in {_POD}, such as a securityContext"
    ),
    r"Insufficient \S+": f"add nodes, or lower {_RESOURCES}",
    "untolerated taint": f"set {_POD}.tolerations",
    "node affinity/selector|affinity rules|topology spread": (
        f"check nodeSelector, affinity and topologySpreadConstraints in {_POD}"
    ),
    "ErrImage|ImagePullBackOff|InvalidImageName": (
        f"check the images in spec.bundle.runtime, and {_POD}.imagePullSecrets"
    ),
    "(?i:persistentvolumeclaim)|FailedMount|FailedAttachVolume": f"check {_POD}.volumes",
    "service ?account .* not found": f"check {_POD}.serviceAccountName",
    "no PriorityClass": f"check {_POD}.priorityClassName",
    "RuntimeClass": f"check {_POD}.runtimeClassName",
    "See root cause above": (
        "`kubectl specrelease logs --previous` has it; if it names specrelease_pod, keep the "
        "PYTHONPATH that the engine is given, or set spec.bundle.runtime.control to restart"
    ),
    "CreateContainerConfigError": f"check env and envFrom in {_POD}.containers",
    "more than one PodDisruptionBudget": "set spec.disruptionBudget.enabled to false",
    "^LeaderWorkerSet .*(404|could not find the requested resource)": (
        "install LeaderWorkerSet, or unset spec.bundle.runtime.topology.nodes"
    ),
    "denied (the )?request": f"meet that policy in {_POD}",
}


def drafters_template(spec: ReleaseSpec) -> str:
    return "spec.drafter.template" if spec.drafter and spec.drafter.template else "spec.template"


def with_remedy(words: str, *, is_sealing: bool = False, template: str = "spec.template") -> str:
    """A scheduler gives a reason for each kind of node, so there may be several."""
    if re.search(r"exceeded quota.*requested: (count/|configmaps|secrets|services|pods)", words):
        return f"{words} (raise the quota)"
    resources = "spec.sealing.resources" if is_sealing else f"the resources in {_POD}.containers"
    found = [it for pattern, it in _REMEDIES.items() if re.search(pattern, words)]
    advice = "; ".join(found).format(resources=resources).replace(_POD, f"{template}.spec")
    return f"{words} ({advice})" if found else words
