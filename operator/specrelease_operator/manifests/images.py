"""An image's digest, from what a kubelet reports. The operator never asks a registry."""

import re

_REPOSITORY_DIGEST = re.compile(r"(?:[a-z-]+://)?(?P<repository>.+)@(?P<digest>sha\d+:[0-9a-f]+)")
# What containerd and CRI-O call an image that came from an archive.
_SIDE_LOADED = re.compile(r"(docker\.io/library/)?import-\d{4}-\d\d-\d\d|localhost/.+")
_TAG = re.compile(r":[^:/]+$")


def has_digest(image: str) -> bool:
    return "@" in image


def by_digest(image: str, image_id: str) -> str:
    """An image that was loaded onto the node has no digest to be pulled by, and keeps its tag.

    The repository stays the user's. A node may report a mirror's, or another that it pulled the
    same image from, which other nodes may have no right to. A digest names the same bytes in any.
    """
    reported = _REPOSITORY_DIGEST.fullmatch(image_id)
    if has_digest(image) or reported is None or _SIDE_LOADED.fullmatch(reported["repository"]):
        return image
    return f"{_TAG.sub('', image)}@{reported['digest']}"
