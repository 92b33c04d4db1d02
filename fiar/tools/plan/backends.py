"""The backends that the plugin would try for a server, and what each would allocate."""

from dataclasses import dataclass, replace

from fiar.capacity import LAYOUTS, Capacity, Plan, Router, TrtllmLayout, plan_workspace
from fiar.capacity.backend_order import LARGEST_TIMED_BYTES, backend_order, served_bytes
from fiar.capacity.profile import Tuning, load_profile
from fiar.capacity.route import COLLECTIVE
from fiar.errors import UsageError
from fiar.serving.demands import Workload
from fiar.serving.gpus import GpuModel
from fiar.serving.settings import PluginSettings


@dataclass(frozen=True)
class Machine:
    gpu: GpuModel
    nodes: int  # that the group spans
    granularity_bytes: int


@dataclass(frozen=True)
class Candidate:
    plan: Plan
    router: Router


def plan_backends(
    wanted: str | tuple[str, ...], deployment: Workload, machine: Machine, settings: PluginSettings
) -> tuple[list[Candidate], int]:
    """The candidates in their order, and the most bytes that those which are held take together."""
    cap_bytes, limit_bytes = settings.max_workspace_bytes, deployment.cutoff_bytes()
    tunings = load_profile(settings.profile).tunings if settings.profile else ()
    # A profile may begin with the fallback, up to a size from which its later entries serve.
    floor_bytes = tunings and tunings[0].is_fallback_for_small_calls and tunings[0].cutoff_bytes
    measured = {tuning.backend: tuning for tuning in tunings[bool(floor_bytes) :]}
    names = backend_order(wanted, list(measured), batch_invariant=deployment.batch_invariant)
    unfit = {
        "mnnvl": not machine.gpu.has_multicast,
        "trtllm": machine.nodes > 1 or float(machine.gpu.capability) < 9,
    }
    cutoffs_bytes = {
        name: min(limit_bytes, measured.get(name, Tuning(name)).cutoff_bytes or limit_bytes)
        for name in names
        if not unfit.get(name)
    }
    if floor_bytes and wanted not in LAYOUTS and not deployment.batch_invariant:
        past_floor = [name for name, size in cutoffs_bytes.items() if size > floor_bytes]
        cutoffs_bytes = {name: cutoffs_bytes[name] for name in past_floor if name in measured}
    held = served_bytes({name: size for name, size in cutoffs_bytes.items() if name in measured})

    def candidate(name: str, cutoff_bytes: int) -> Candidate:
        layout = LAYOUTS[name](deployment.tp)
        if name != "host":  # whose unit is a page, and not the driver's
            layout = replace(layout, granularity_bytes=machine.granularity_bytes)
        if isinstance(layout, TrtllmLayout):
            layout = replace(layout, fp32=deployment.demands()[0].dtype == "float32")
        limit = measured.get(name, Tuning(name)).oneshot_limit_bytes
        plan = plan_workspace(
            layout,
            deployment.demands(),
            cap_bytes,
            cutoff_bytes=cutoff_bytes,
            oneshot_limit_bytes=limit,
        )
        return Candidate(plan, Router(Capacity(layout, plan.buffer_bytes, limit), cutoff_bytes))

    candidates, refusals = {}, []
    for name, cutoff_bytes in cutoffs_bytes.items():
        try:
            candidates[name] = candidate(name, held.get(name, cutoff_bytes))
        except UsageError as error:
            refusals.append(str(error))
    if refusals and not candidates:
        raise UsageError("; ".join(refusals))

    sizes = {name: found.plan.allocation_bytes for name, found in candidates.items()}
    if held or COLLECTIVE in measured:
        total_bytes = sum(sizes.get(name, 0) for name in held)
    else:  # timing leaves one backend its full size, and the others the sizes that were timed
        timed_bytes = min(limit_bytes, LARGEST_TIMED_BYTES)
        small = {name: candidate(name, timed_bytes).plan.allocation_bytes for name in sizes}
        total_bytes = sum(small.values()) + max((sizes[n] - small[n] for n in sizes), default=0)
    return list(candidates.values()), min(total_bytes, cap_bytes or total_bytes)
