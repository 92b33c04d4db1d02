"""The report of `fiar plan` on one server of either engine, as its JSON document."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fiar.capacity import (
    LAYOUTS,
    Capacity,
    Plan,
    Router,
    TrtllmLayout,
    format_bytes,
    plan_workspace,
)
from fiar.capacity.backend_order import (
    LARGEST_TIMED_BYTES,
    backend_order,
    served_bytes,
    why_p2p_is_off,
)
from fiar.capacity.profile import Tuning, load_profile
from fiar.capacity.route import COLLECTIVE
from fiar.errors import UsageError
from fiar.serving.demands import Caller, Workload
from fiar.serving.gpus import GpuModel
from fiar.serving.settings import VARIABLES, choose_backend, read_settings, why_no_peer_stores
from fiar.serving.vllm_releases import FUSE_BY_HAND, RELEASES, TESTED_RELEASES, Release
from fiar.tools.plan import sglang
from fiar.tools.plan.flags import Arguments, read_truth
from fiar.tools.plan.server_command import ServerCommand
from fiar.tools.plan.stock import judge
from fiar.tools.plan.vllm import EAGER_SWITCH, batch_limits, load_server, shards_tokens

_NULL_KEYS = """draft method num_speculative_tokens max_num_seqs max_num_batched_tokens vllm_version
    backend fusion_tokens fused_by"""


class Report:
    """`values` starts as the report on a server that fiar leaves alone."""

    def __init__(
        self, command: ServerCommand, arguments: Arguments, gpu: GpuModel, granularity_bytes: int
    ) -> None:
        self._command, self._arguments, self._flags = command, arguments, arguments.flags
        self._gpu, self._granularity_bytes = gpu, granularity_bytes
        given = {name: value for name in VARIABLES if (value := command.variable(name))}
        if "FIAR_PROFILE" in given:
            given["FIAR_PROFILE"] = command.host_path(given["FIAR_PROFILE"])
        self._settings = read_settings(given)
        self.capacity: Capacity | None = None  # of the first backend
        self.notes = [*command.notes, *arguments.notes]
        self.values: dict[str, Any] = {
            "engine": command.engine,
            "model": self._flags.model,
            "tp": self._flags.tensor_parallel_size or 1,
            "nodes": 1,
            **dict.fromkeys(_NULL_KEYS.split()),
            **dict.fromkeys(("buffer_bytes", "allocation_bytes", "total_allocation_bytes"), 0),
            "capped": False,
            "max_workspace_bytes": self._settings.max_workspace_bytes,
            "share": "none",
            **{key: [] for key in ("candidates", "demands", "stock")},
            "notes": self.notes,
        }

    @property
    def own_stock(self) -> dict[str, Any] | None:
        """The verdict on the server's own release."""
        verdicts = {stock["vllm_version"]: stock for stock in self.values["stock"]}
        return verdicts.get(self.values["vllm_version"])

    def add_vllm(self, release: Release, stock_variables: dict[str, str]) -> None:
        """`stock_variables` hold for the server without fiar only."""
        requests, tokens = batch_limits(self._flags, release, self._gpu)
        self.values.update(vllm_version=release.name, num_speculative_tokens=0)
        self.values.update(max_num_seqs=requests, max_num_batched_tokens=tokens)
        if self.values["tp"] == 1:
            return self.notes.append("At TP 1 there is no all-reduce, so no config was read.")
        server = load_server(self._command, self._arguments, self._gpu, release)
        deployment, drafter = server.deployment(), server.speculation.drafter
        stock = server.with_variables(stock_variables)
        self.notes += [*server.notes(), *(f"Not sure: {gap}." for gap in server.gaps)]
        self.values.update(
            model=server.target.model,
            draft=drafter and drafter.model,
            method=deployment.method,
            num_speculative_tokens=deployment.num_speculative_tokens,
            nodes=server.nodes,
            max_num_seqs=deployment.max_num_seqs,
            max_num_batched_tokens=deployment.max_num_batched_tokens,
            stock=[
                judge(replace(stock, release=RELEASES[name]), self._granularity_bytes)
                for name in sorted({*TESTED_RELEASES, release.name})
            ],
        )
        choice = choose_backend(
            self._settings.backend,
            server.backend,
            batch_invariant=deployment.batch_invariant,
            sleep_mode=bool(self._flags.enable_sleep_mode),
        )
        if choice.wanted is None:
            return self._disable(choice.reason)
        is_eager = server.switch(EAGER_SWITCH, release.eager_by_default)
        if not (deployment.limits.largest_bytes or is_eager):
            return self._disable(f"it fuses nothing on these GPUs, and {EAGER_SWITCH} is off")
        self.notes += [f"The backend is {choice.reason}."] if choice.reason else []
        uses_flashinfer = bool(deployment.limits.fusion_bytes or deployment.limits.eager_bytes)
        if not self._add_fiar(choice.wanted, deployment, server.other_traffic(), uses_flashinfer):
            return None
        if shards_tokens(self._flags):
            self.values.update(share="little", demands=[])
            self.notes[-1] = (
                "fiar takes little: with expert parallelism and a MegaMoE backend or data "
                "parallelism, the experts take sharded tokens. That leaves attention's all-reduce "
                "at most, and not even that in models such as DeepSeek-V4."
            )
        elif bound := deployment.fusion_token_bound():
            self.values.update(fusion_tokens=bound, fused_by="pass")
        elif server.is_one_of(FUSE_BY_HAND & release.uncompiled_architectures):
            bound = deployment.hand_written_token_bound(deployment.target.hidden)
            if bound and not deployment.batch_invariant:
                bound = min(bound, deployment.max_num_batched_tokens)
                self.values.update(fusion_tokens=bound, fused_by="model")

    def add_sglang(self) -> None:
        flags, options = self._flags, sglang.read_options(self._flags)
        per_node = self._gpu.per_node
        if flags.nnodes:
            per_node = max(options.tp * (flags.pp_size or 1) // flags.nnodes, 1)
        self.values.update(draft=sglang.draft_model(flags), method=flags.speculative_algorithm)
        self.values.update(nodes=-(-options.tp // per_node))
        self.notes += [f"Not sure: {gap}." for gap in self._arguments.gaps]
        for flag, successor in sglang.REMOVED_FLAGS.items():
            if getattr(flags, flag[2:].replace("-", "_")):
                self.notes.append(f"SGLang 1.0.1 refuses {flag}: give {successor}.")
        if reason := options.idle_reason(self._settings.backend):
            return self._disable(reason)
        deployment = sglang.load_deployment(self._command, flags)
        wanted = options.wanted_backend(self._settings.backend, on_gpus=True)
        if self._add_fiar(
            wanted, deployment, sglang.other_traffic(flags), bool(options.fusion_backend)
        ):
            self.values.update(fusion_tokens=deployment.fusion_token_bound(), fused_by="model")

    def _disable(self, reason: str) -> None:
        self.notes.append(f"{self._command.engine} keeps its own all-reduce: {reason}.")

    def _add_fiar(
        self,
        wanted: str | tuple[str, ...],
        deployment: Workload,
        other_traffic: Sequence[str],
        stock_uses_flashinfer: bool,
    ) -> bool:
        """Whether any backend serves."""
        command, engine = self._command, self._command.engine.upper()
        if not read_truth(command.variable(f"FIAR_{engine}") or "1", f"FIAR_{engine}"):
            self.notes.append(f"FIAR_{engine} is off, so this server runs without fiar.")
        plugins = command.variables.get(f"{engine}_PLUGINS", "fiar")
        if "fiar" not in plugins.replace(",", " ").split():
            self.notes.append(f"{engine}_PLUGINS leaves fiar out, so this server runs without it.")

        nodes = self.values["nodes"]
        is_on_pcie = not self._gpu.has_nvlink and nodes == 1 and deployment.tp in (4, 6, 8)
        reason = why_no_peer_stores(
            self._settings.backend,
            custom_all_reduce_is_off=self._flags.disable_custom_all_reduce or is_on_pcie,
            stock_uses_flashinfer=stock_uses_flashinfer,
        )
        if not self._gpu.has_peer_access:
            reason = "the driver gives these GPUs no peer access"
        if self._settings.backend == "auto":
            names = "NCCL_P2P_DISABLE", "NCCL_P2P_LEVEL"
            reason = why_p2p_is_off({name: command.variable(name) for name in names}) or reason
        if reason or not self._add_backends(wanted, deployment):
            self._disable(reason or "FIAR_BACKEND or FIAR_PROFILE leaves no backend for these GPUs")
            return False

        self.values["share"] = "unknown" if other_traffic else "all"
        if nodes > 1 and not self._gpu.has_fabric:
            self.values["share"] = "none"
            self._disable(f"no backend starts unless NVLink joins the group's {nodes} hosts")
        elif other_traffic:
            self.notes.append(
                f"How much fiar takes is unknown: with {' and '.join(other_traffic)}, a model may "
                "use other collectives in place of the all-reduce. The routes are for what remains."
            )
        return True

    def _add_backends(self, wanted: str | tuple[str, ...], deployment: Workload) -> bool:
        """Those that the plugin would try, in its order, and what each would allocate."""
        cap_bytes, limit_bytes = self._settings.max_workspace_bytes, deployment.cutoff_bytes()
        tunings = list(
            load_profile(self._settings.profile).tunings if self._settings.profile else ()
        )
        # A profile may begin with the fallback, up to a size from which its later entries serve.
        floor_bytes = 0
        if tunings and tunings[0].is_fallback_for_small_calls:
            floor_bytes = tunings.pop(0).cutoff_bytes or 0
            size = format_bytes(floor_bytes)
            self.notes.append(f"FIAR_PROFILE leaves calls of up to {size} to the engine.")
        measured = {tuning.backend: tuning for tuning in tunings}
        names = backend_order(wanted, list(measured), batch_invariant=deployment.batch_invariant)
        unfit = {
            "mnnvl": not self._gpu.has_multicast,
            "trtllm": self.values["nodes"] > 1 or float(self._gpu.capability) < 9,
        }
        cutoffs_bytes = {
            name: min(limit_bytes, measured.get(name, Tuning(name)).cutoff_bytes or limit_bytes)
            for name in names
            if not unfit.get(name)
        }
        if floor_bytes and wanted not in LAYOUTS and not deployment.batch_invariant:
            past_floor = [name for name, size in cutoffs_bytes.items() if size > floor_bytes]
            cutoffs_bytes = {name: cutoffs_bytes[name] for name in past_floor if name in measured}
        held = served_bytes(
            {name: size for name, size in cutoffs_bytes.items() if name in measured}
        )

        def plan(name: str, cutoff_bytes: int) -> Plan:
            layout = LAYOUTS[name](deployment.tp)
            if name != "host":  # whose unit is a page, and not the driver's
                layout = replace(layout, granularity_bytes=self._granularity_bytes)
            if isinstance(layout, TrtllmLayout):
                layout = replace(layout, fp32=deployment.demands()[0].dtype == "float32")
            return plan_workspace(
                layout,
                deployment.demands(),
                cap_bytes,
                cutoff_bytes=cutoff_bytes,
                oneshot_limit_bytes=measured.get(name, Tuning(name)).oneshot_limit_bytes,
            )

        plans, refusals = {}, []
        for name, cutoff_bytes in (cutoffs_bytes | held).items():
            try:
                plans[name] = plan(name, cutoff_bytes)
            except UsageError as error:
                refusals.append(str(error))
        if not plans:
            if refusals:
                raise UsageError("; ".join(refusals))
            return False

        sizes = {name: found.allocation_bytes for name, found in plans.items()}
        if held or COLLECTIVE in measured:
            total_bytes = sum(sizes.get(name, 0) for name in held)
        else:  # timing leaves one backend its full size, and the others the sizes that were timed
            timed_bytes = min(limit_bytes, LARGEST_TIMED_BYTES)
            small = {name: plan(name, timed_bytes).allocation_bytes for name in sizes}
            total_bytes = sum(small.values()) + max(sizes[name] - small[name] for name in sizes)
        keys = "buffer_bytes", "allocation_bytes", "capped"
        candidates = [
            {"backend": name, **{key: getattr(found, key) for key in keys}}
            for name, found in plans.items()
        ]
        first = next(iter(plans))
        crossover_bytes = measured.get(first, Tuning(first)).oneshot_limit_bytes
        self.capacity = replace(plans[first].capacity, oneshot_limit_bytes=crossover_bytes)
        router = Router(self.capacity, (cutoffs_bytes | held)[first])
        self.values.update(
            candidates[0],
            candidates=candidates,
            total_allocation_bytes=min(total_bytes, cap_bytes or total_bytes),
            demands=[_demand(caller, self.capacity, router) for caller in deployment.callers()],
        )
        return True


def _demand(caller: Caller, capacity: Capacity, router: Router) -> dict[str, Any]:
    demand = caller.demand
    reach = min(demand.max_tokens, caller.max_tokens)
    routes = [
        {"tokens": [span[0], span[-1]], "route": route.kind, "reason": route.reason}
        for span, route in router.spans(demand.hidden, demand.dtype, reach)
    ]
    if reach < caller.max_tokens:
        tokens = [reach + 1, caller.max_tokens]
        routes.append(
            {"tokens": tokens, "route": "collective", "reason": "past vLLM's size limits"}
        )
    return {
        "source": demand.source,
        "hidden": demand.hidden,
        "max_tokens": demand.max_tokens,
        "dtype": demand.dtype,
        "decode_tokens": list(caller.decode_tokens),
        "graph_tokens": list(caller.graph_tokens),
        "usable_tokens": capacity.usable_tokens(demand.hidden, demand.dtype),
        "routes": routes,
    }
