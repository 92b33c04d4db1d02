"""`plan`'s first candidate against the real selector, whose backends plan but allocate nothing."""

from itertools import product
from types import SimpleNamespace

import pytest

from fiar.backends.base import BackendContext
from fiar.backends.settings import Settings
from fiar.capacity import LAYOUTS
from fiar.capacity.profile import Profile, Tuning, save_profile
from fiar.distributed.store import StepFailed
from fiar.errors import UsageError
from fiar.runtime import selector
from fiar.serving.gpus import GPUS
from fiar.serving.settings import choose_backend
from fiar.serving.vllm_releases import RELEASES
from tests.tools.plan.servers import read_server

PROFILES = ["", "trtllm mnnvl cuda", "mnnvl collective", "cuda collective", "collective cuda"]
CAP_BYTES = 64 << 20


def set_up(kind, context, collective):
    layout = LAYOUTS[kind.name](4, **{"tight": True} if kind.name == "trtllm" else {})
    try:
        plan = context.plan(layout)
    except UsageError as error:  # an earlier backend took all that the cap allows
        raise StepFailed(str(error)) from error
    return SimpleNamespace(plan=plan, allocation_bytes=plan.allocation_bytes)


@pytest.mark.parametrize("profile", PROFILES)
def test_the_selector_makes_the_plan_of_the_first_candidate(
    cli, model, tmp_path, monkeypatch, profile
):
    monkeypatch.setattr(selector.steps, "set_up", set_up)
    monkeypatch.setattr(selector.timing, "is_meaningful", lambda context: False)
    monkeypatch.setattr(selector.Selector, "_find_peer_fault", lambda self: None)
    target = model({"hidden_size": 7168, "dtype": "bfloat16"})
    tunings = tuple(Tuning(name, 1 << 18, 1 << 22) for name in profile.split())
    save_profile(Profile({}, tunings), path := tmp_path / "profile.json")
    for backend, sleeps, invariant, cap_bytes in product(
        ["auto", "trtllm"], [False, True], [False, True], [None, CAP_BYTES]
    ):
        wanted = choose_backend(
            backend, "auto", batch_invariant=invariant, sleep_mode=sleeps
        ).wanted
        if wanted is None:
            continue
        variables = {
            "FIAR_BACKEND": backend,
            "FIAR_PROFILE": str(path) if tunings else "",
            "FIAR_MAX_WORKSPACE": str(cap_bytes or ""),
            "VLLM_BATCH_INVARIANT": str(int(invariant)),
        }
        text = f"vllm serve {target} -tp 4 --enable-sleep-mode={sleeps}"
        report = cli.json("plan", "--gpu", "h200", "--", text, env=variables)
        server = read_server(text.split()[2:], variables, GPUS["h200"], RELEASES["0.36"])
        deployment = server.deployment()

        settings = Settings(
            tuple(deployment.demands()), "cuda", wanted, cap_bytes, invariant, True, None,
            deployment.cutoff_bytes(), None, False, True, True, tunings,
        )  # fmt: skip
        context = BackendContext(
            None,
            None,
            SimpleNamespace(size=4),
            [SimpleNamespace(gpu=True, machine="one")],
            settings,
            None,
        )
        first = (
            selector.Selector(context, SimpleNamespace(is_worth_timing=False, given_fallback=None))
            .select()
            .first
        )
        made = (first.plan.layout.backend, first.plan.buffer_bytes) if first else (None, 0)
        assert (report["backend"], report["buffer_bytes"]) == made, (text, variables)
