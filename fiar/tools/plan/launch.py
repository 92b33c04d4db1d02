"""Finds the servers that a command, a script or a manifest starts, behind whatever wraps them."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise, takewhile

from tree_sitter import Node

from fiar.errors import UsageError
from fiar.tools.plan.manifests import MANIFEST, read_containers
from fiar.tools.plan.server_command import ServerCommand
from fiar.tools.plan.shell import Shell, UnreadableScript, parse
from fiar.tools.plan.shell_words import Reading
from fiar.tools.plan.unknowns import WAY_OUT, is_known, shown, unknown

# What starts each engine's server: one or two words, the first without its folder.
_PROGRAMS = {
    "vLLM": r"vllm(\.entrypoints\.cli\.main)? serve|vllm\.entrypoints\.[\w.]*server|api_server\.py"
    r"|dynamo\.vllm",
    "SGLang": r"sglang serve|sglang(_router)?\.launch_server|dynamo\.sglang",
    "TensorRT-LLM": r"trtllm-serve|dynamo\.trtllm|tensorrt_llm\.commands\.serve",
    "Text Generation Inference": r"text-generation-(launcher|inference:\S+)",
    "Triton Inference Server": r"tritonserver|launch_triton_server\.py",
    "LMDeploy": r"lmdeploy serve",
    "llama.cpp": r"llama-server",
    "Ollama": r"ollama serve",
}
_OTHER_ACCELERATOR = re.compile(
    r"(?:^\S*?|\s--(?:device|quantization)[ =])\b(rocm|ascend|gaudi|neuron|tpu|npu|xpu|hpu)\b"
)
_ASSIGNMENT = re.compile(r"(?s)(?:--env=)?([A-Za-z_]\w*)=(.*)")
_ONLY_MENTION = ("echo", "printf", "grep", "pgrep", "pkill", "man", "which")
_NO_MODEL = re.compile(r"(^|/)(python[\d.]*|(ba)?sh|tail|exec)$|\.(sh|py|ya?ml)$")
_RUNS_A_SCRIPT = re.compile(r"(ba|z|da)?sh|ssh|sbatch|srun|exec|nohup")
_TAKES_A_SCRIPT = re.compile(r"-[a-z]*c|--wrap|--command|ssh|tmux")
_CONTAINER_SWITCHES = re.compile(
    r"-[ditPq]+|--(rm|init|privileged|detach|interactive|tty|read-only|replace|quiet"
    r"|publish-all|no-healthcheck|oom-kill-disable)"
)
_BIND_OPTIONS = ("-B", "--bind", "--container-mounts")  # Apptainer's and srun's
_SLURM_VARIABLES = {
    "-N|--nodes": ("SLURM_NNODES", "SLURM_JOB_NUM_NODES"),
    "--gpus-per-node|--gres": ("SLURM_GPUS_PER_NODE", "SLURM_GPUS_ON_NODE"),
}
# What web pages and word processors make of a command, and what fixes it.
_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\xa0", "''\"\" ", "\u200b\ufeff\0\1")
_FIXES = {
    r"(?m)^ENV +(\w+) +": r"export \1=",  # a Dockerfile's
    r"(?m)^(ENV |ARG |Environment=)": "export ",  # and systemd's
    r"(?m)^ExecStart=": "",
    r'(?<![^\s"])[\u2013\u2014]-?(?=[a-z])': "--",
    r"\A\s*`([^`]+)`\s*\Z": r"\1",
    r"(?m)^\S*\$ |`#[^`\n]*`|\\[ \t]+(?=[-#\n])|\\\s*\Z": " ",
}
_PLACEHOLDER = re.compile(
    r"(?<![<\w])<[A-Za-z][\w ./|-]{0,80}(?<!\s)>|\{\{ ?[\w.][^{}\n]{0,80}\}\}"
)
_SYNTAX_WORD = re.compile(r"[\d&]?[<>][\w<>&./-]*|[\w=./-]*[;&|]+|\\|\$\w+")


def find_servers(words: Sequence[str], environ: Mapping[str, str]) -> list[ServerCommand]:
    """Each server that `words` start, in order. One word is the text of a script or a manifest."""
    text = words[0]
    if len(words) > 1 or os.path.lexists(text):
        quoted = (word if _SYNTAX_WORD.fullmatch(word) else shlex.quote(word) for word in words)
        text = " ".join(quoted)
    text = text.encode(errors="replace").decode().translate(_TYPOGRAPHY)
    text = re.sub(r"(?m)^```\w*", "", "\n".join(text.splitlines()))
    Reading().spend(len(text))
    host = ServerCommand((), {**environ, "PWD": os.getcwd()})
    try:
        # A script that starts nothing as things stand may be waiting for an argument.
        servers = _search(text, host, Reading()) or _search(text, host, Reading(trusts_unset=False))
    except RecursionError:
        raise UsageError("the command is nested too deeply to read") from None
    if servers:
        return servers
    if MANIFEST.match(text):
        remedy = "If these are a Helm chart's values, give the output of `helm template`"
    else:
        remedy = f"Give the server's command, or a file's text as \"$(cat FILE)\". {WAY_OUT}"
    raise UsageError("the command starts no server of vLLM or SGLang", remedy=remedy)


def _search(text: str, host: ServerCommand, reading: Reading) -> list[ServerCommand]:
    shell = _Launcher(host, reading)
    try:
        if MANIFEST.match(text):
            for container in read_containers(text, shell.interpolate):
                shell.start_container(container)
        else:
            shell.run_paste(text)
    except UnreadableScript as error:
        if not shell.servers:
            raise
        reading.notes.append(f"Later servers are left out: {error.args[0]}.")
    if names := ", ".join(reading.unset_in_tests):
        reading.notes.append(f"Tests took these as empty, since they are not set: {names:.300}.")
    notes = dict.fromkeys(reading.notes)
    return [replace(server, notes=[*server.notes, *notes]) for server in shell.servers]


class _Launcher(Shell):
    def __init__(self, context: ServerCommand, reading: Reading) -> None:
        super().__init__({name: (value,) for name, value in context.variables.items()}, reading)
        self._context = context
        self.servers: list[ServerCommand] = []

    def interpolate(self, text: str) -> str:
        """As Compose fills in the variables of its host."""
        escaped = re.sub(r'["\\`]|\$(\$|(?![\w{]))', lambda found: f"\\{found[0][0]}", text)
        return self.text(parse(f'"{escaped}"', []).children[0].children[0]) if "$" in text else text

    def run_paste(self, text: str) -> None:
        """A script, or a server's arguments alone."""
        statements = self.run_script(text).named_children
        if not self.servers and [node.type for node in statements] == ["command"]:
            words = self.words(statements[0].named_children)
            assignments = list(takewhile(_ASSIGNMENT.match, words))
            words = words[len(assignments) :]
            self._inner(assignments)._start_image(words, "".join(words).startswith("-"))

    def run_script(self, text: str, arguments: Sequence[str] = ()) -> Node:
        for option, names in _SLURM_VARIABLES.items():
            if given := re.search(rf"(?m)^#SBATCH +(?:{option})[= ]*(?:\S*:)?(\d+)\s", text):
                self.variables |= dict.fromkeys(names, (given[1],))
        for pattern, fixed in _FIXES.items():
            text = re.sub(pattern, fixed, text)
        script = parse(_PLACEHOLDER.sub(lambda found: unknown(found[0]), text), self.reading.notes)
        self.variables["@"] = tuple(arguments)
        self.run([script])
        return script

    def script_at(self, path: str) -> str | None:
        try:
            return self._here().read(path).decode("utf-8-sig", "replace").replace("\r", "")
        except UsageError:
            return None

    def start(self, words: list[str], stdin: str = "") -> None:
        """Wrappers such as env, sudo and srun are skipped, except for what they set."""
        takes_a_script, runs_a_script = False, False
        for index, word in enumerate(takewhile(lambda word: word not in _ONLY_MENTION, words)):
            self.reading.spend(len(words))
            name, before, rest = os.path.basename(word), words[:index], words[index + 1 :]
            if len(word.split(maxsplit=1)) > 1 and (takes_a_script or word.startswith("--wrap=")):
                self._inner(before).run_script(word.removeprefix("--wrap="), rest[1:])
                continue
            two_words = " ".join([name.replace(" ", ""), *rest[:1], ""])
            for engine, program in _PROGRAMS.items():
                if match := re.match(f"({program}) ", two_words):
                    return self._inner(before)._add(engine, rest[match[1].count(" ") :])
            if name in ("docker", "podman", "nerdctl") and "run" in rest[:2]:
                host = self._inner(before)
                return host.start_container(
                    _docker_run(rest[rest.index("run") + 1 :], host._here())
                )
            if name.endswith(".sif") and "run" in before:
                return self._inner(before, word)._start_image(rest["instance" in before :])
            is_script = (runs_a_script or not index) and name.endswith((".sh", ".sbatch", ".slurm"))
            if is_script and (script := self.script_at(word)):
                self._inner(before).run_script(script, rest)
            takes_a_script |= bool(_TAKES_A_SCRIPT.fullmatch(word))
            runs_a_script |= bool(_RUNS_A_SCRIPT.fullmatch(name))
        if stdin and runs_a_script:
            self._inner(words).run_script(stdin)

    def start_container(self, container: ServerCommand) -> None:
        """It has the files that the script wrote, but none of the host's variables."""
        files = {key: value for key, value in self._here().variables.items() if key[:1] == "/"}
        variables = {"PWD": self.path_of("."), **files, **container.variables}
        self._child(replace(container, variables=variables))._start_image([*container.arguments])

    def _start_image(self, words: list[str], is_a_server: bool = False) -> None:
        """`words` are a command, or else the arguments of a program that only the image names."""
        found = len(self.servers)
        self.start([os.path.basename(self._context.image), *words])
        words = words[words[:1] == ["serve"] :]
        if len(self.servers) > found or not words or _NO_MODEL.search(words[0]):
            return
        has_flags = any(word.startswith("-") for word in words[:2]) or len(words) == 1
        is_a_server |= bool(re.search(r"vllm(-openai\S*)?([:@]|$)", self._context.image))
        is_a_server |= bool(
            re.search(r"(^| )--?(tp(\b|\d)|tensor.par)|^[^-].* --config", " ".join(words))
        )
        if is_a_server and has_flags:
            self._add("SGLang" if "--model-path" in words else "vLLM", words)

    def _add(self, engine: str, arguments: list[str]) -> None:
        if other := _OTHER_ACCELERATOR.search(" ".join([self._context.image, *arguments])):
            engine += f" for {other[1]}"
        server = replace(self._here(), engine=engine, arguments=arguments)
        if "--help" not in "".join(arguments) and server not in self.servers:
            self.servers.append(server)

    def _here(self) -> ServerCommand:
        variables = {name: " ".join(items) for name, items in self.variables.items() if items}
        return replace(self._context, variables=variables)

    def _inner(self, wrappers: Sequence[str], image: str = "") -> "_Launcher":
        """The shell of a program that `wrappers` start."""
        context = self._here()
        options = list(pairwise(part for word in wrappers for part in word.split("=", 1)))
        dropped = {name for option, name in options if option in ("-u", "--unset")}
        variables = {
            name: value for name, value in context.variables.items() if name not in dropped
        }
        variables |= {found[1]: found[2] for found in map(_ASSIGNMENT.match, wrappers) if found}
        binds = ",".join(value for option, value in options if option in _BIND_OPTIONS)
        mounts = [*context.mounts, *filter(None, binds.split(","))]
        context = replace(context, variables=variables, mounts=mounts, image=image or context.image)
        return self._child(context)

    def _child(self, context: ServerCommand) -> "_Launcher":
        child = _Launcher(context, self.reading)
        child.servers = self.servers
        return child


def _docker_run(arguments: list[str], host: ServerCommand) -> ServerCommand:
    variables, mounts, notes, entry_point, image = {}, [], [], [], ""
    words = iter(arguments)
    for word in words:
        option, equals, value = word.partition("=")
        # A word that is not known may hold more options.
        if word[:1] != "-" and (is_known(word) or re.search(r"(?i)ima?g|[:/]", shown(word))):
            image = word
            break
        if word[:1] != "-" or _CONTAINER_SWITCHES.fullmatch(option):
            continue
        value = value if equals else next(words, "")
        name, equals, given = value.partition("=")
        if option in ("-e", "--env") and (equals or name in host.variables):
            variables[name] = given if equals else host.variables[name]
        elif option in ("-v", "--volume"):
            mounts.append(value)
        elif option == "--mount":
            keys = "src|source", "dst|destination|target"
            mounts.append(
                ":".join("".join(re.findall(rf"\b(?:{key})=([^,]*)", value)) for key in keys)
            )
        elif option == "--entrypoint":
            entry_point = ["exec", *value.split()] if value else []
        elif option == "--env-file":
            notes.append(f"The variables of {shown(value)} are left out.")
    return ServerCommand([*entry_point, *words], variables, mounts=mounts, image=image, notes=notes)
