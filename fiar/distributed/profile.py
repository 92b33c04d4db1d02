"""The topology that a profile holds for."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from fiar.capacity.profile import Profile
from fiar.distributed.topology import RankTopology, why_no_multicast, why_no_peer_mapping
from fiar.errors import UsageError


def describe_topology(topologies: Sequence[RankTopology]) -> dict[str, Any]:
    """Without host names, so that one profile serves every like set of nodes."""
    return {
        "ranks_per_host": sorted(Counter(place.machine for place in topologies).values()),
        "devices": sorted({place.gpu.name if place.gpu else "cpu" for place in topologies}),
        "peer_mapped": why_no_peer_mapping(topologies) is None,
        "multicast": why_no_multicast(topologies) is None,
    }


def require_topology(profile: Profile, topologies: Sequence[RankTopology], path: object) -> None:
    differences = [
        f"{key} {profile.topology.get(key)!r} there, {value!r} here"
        for key, value in describe_topology(topologies).items()
        if profile.topology.get(key) != value
    ]
    if differences:
        raise UsageError(
            f"profile {path} is from another topology ({'; '.join(differences)})",
            remedy="Measure again with fiar bench --save-profile",
        )
