from fiar.capacity import MnnvlLayout, Router, plan_workspace
from fiar.tools.plan.flags import read_arguments
from fiar.tools.plan.server_command import ServerCommand
from fiar.tools.plan.vllm import FLAGS, load_server


def read_server(words, variables, gpu, release):
    command = ServerCommand(tuple(map(str, words)), variables, "vLLM")
    return load_server(command, read_arguments(command, FLAGS), gpu, release)


def mnnvl_router(deployment):
    cutoff_bytes = deployment.cutoff_bytes()
    plan = plan_workspace(
        MnnvlLayout(deployment.tp), deployment.demands(), cutoff_bytes=cutoff_bytes
    )
    return Router(plan.capacity, cutoff_bytes)
