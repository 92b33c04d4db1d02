"""Jobs that run the installed vLLM's own parser and config."""

from unittest import mock


def _parser():
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    return parser, ServeSubcommand().subparser_init(parser.add_subparsers())


def flags():
    """For each spelling of each flag: its key, and whether it takes a value."""
    actions = _parser()[1]._option_string_actions
    return {name: (action.dest, action.nargs != 0) for name, action in actions.items()}


def configure(commands):
    """What a server on an H100 makes of each list of arguments, with its variables."""
    from vllm import EngineArgs
    from vllm.config import vllm
    from vllm.platforms import current_platform
    from vllm.usage.usage_lib import UsageContext

    from fiar.vllm.deployment import describe

    def fuses_by_default(config):  # the one question that must see a GPU
        with (
            mock.patch.object(current_platform, "is_cuda", return_value=True),
            mock.patch("vllm.utils.flashinfer.has_flashinfer", return_value=True),
        ):
            return vllm.enable_allreduce_rms_fusion(config)

    for level in vllm.OPTIMIZATION_LEVEL_TO_CONFIG.values():
        passes = level["compilation_config"]["pass_config"]
        if passes["fuse_allreduce_rms"] is vllm.enable_allreduce_rms_fusion:
            passes["fuse_allreduce_rms"] = fuses_by_default
    current_platform.get_device_total_memory = lambda: 80 << 30
    current_platform.support_static_graph_mode = lambda: True

    parser, results = _parser()[0], []
    for variables, words in commands:
        with mock.patch.dict("os.environ", variables, STAND_IN_CAPABILITY="9.0"):
            arguments = parser.parse_args(["serve", *words])
            arguments.model = arguments.model_tag or arguments.model
            engine = EngineArgs.from_cli_args(arguments)
            config = engine.create_engine_config(UsageContext.OPENAI_API_SERVER)
            compilation = config.compilation_config
            graphs = compilation.cudagraph_mode.name, compilation.cudagraph_capture_sizes
            results.append((arguments.model, describe(config), *graphs))
    return results
