"""A whole engine on the stand-in, as a job of a Host."""

from dataclasses import dataclass

from tests.vllm.device.host import JobFailed

PROMPTS = [[1, 2, 3, 4, 5], list(range(40, 100))]
TIMEOUT_S = 1500


@dataclass
class Run:
    log: str
    result: dict | None  # None if the engine failed


def run_engine(host, arguments, env=None, rpc=()):
    """Starts LLM(**arguments), continues PROMPTS, and calls the workers' methods in `rpc`."""
    try:
        result = host.run(_generate, arguments, rpc, env=env)
    except JobFailed as failure:
        print(failure)
        result = None
    return Run(host.log, result)


def _generate(arguments, rpc):
    from vllm import LLM, SamplingParams

    def pairs(steps):
        return [(token, entry.logprob) for step in steps if step for token, entry in step.items()]

    sampling = SamplingParams(
        temperature=0, max_tokens=6, ignore_eos=True, logprobs=0, prompt_logprobs=0
    )
    llm = LLM(**arguments)
    try:
        answers = llm.generate([{"prompt_token_ids": ids} for ids in PROMPTS], sampling)
        return {
            "prompts": [pairs(answer.prompt_logprobs) for answer in answers],
            "continuations": [pairs(answer.outputs[0].logprobs) for answer in answers],
            **{name: llm.collective_rpc(name) for name in rpc},
        }
    finally:
        llm.llm_engine.engine_core.shutdown()
