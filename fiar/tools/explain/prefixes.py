"""Who printed a line, where and when, as far as its prefixes tell."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

HEAD_CHARS = 512  # of a line, in which its prefixes are looked for
_PREFIX = re.compile(
    r"""(?:[ \t]*+(?:
        \([\w =():.-]{0,80}?pid=\d+[^)]{0,40}\)                 # vLLM's and Ray's workers
      | [\w.-]+:\d+:\d+[ ](?=\[\d+\][ ])                        # NCCL's host, process and thread
      | [a-z][a-z.]*+[\d-][\w.-]*+:?[ ](?=\(|\[rank)            # a host before another prefix
      | (?:[a-z]++|\d++(?:\.\d++){3}):[ ](?=\(|\[rank)          # pdsh's, as a word or an address
      | (?:DEBUG|INFO|WARNING|ERROR|CRITICAL|std(?:out|err)[ ][FP])\b:?
      | (?:\d{4}[-/])?\d\d[-/]\d\d[T ]\d\d:\d\d:\d\d[.,\d]*(?:Z|[ ]?[+-]\d\d:?\d\d|[ ]UTC)?
      | \[[^\]]{1,120}\](?:<std(?:out|err)>)?:?                 # a rank, a time, a file and line
      | (?:[A-Z][a-z]{2}[ ]+\d\d?[ ])?\d\d:\d\d:\d\d[.,\d]*
      | (?:[\w.-]+[ ])?[\w.@-]+\[\d+\]:                         # syslog's host and process
      | [DIWEF]\d{4}[ ][\d:.]+[ ]+\d+[ ][^ \]]+\]               # glog
      | \w+\.py:\d+\]                                           # vLLM's file and line, before 0.8
      | [\w.-]+[ ]+\|[ ]                                        # docker compose
      | \d{1,5}:[ ]                                             # srun --label
      | [->|][ ]
    ))*+""",
    re.VERBOSE,
)
_HOST = r"([A-Za-z0-9][\w.-]{0,252})"
_HOST_LIKE = r"(?!(?:rank|default)\d)(?=[a-z][a-z.]*[\d-]|(?:\d+\.){3}\d)" + _HOST
_NCCL = r"(?<![\w.-])" + _HOST + r":(\d{1,10}):\d{1,10} \[(\d{1,3})\] "
# In each list, the first that matches counts.
_RANKS = [
    re.compile(pattern)
    for pattern in (
        r"\[(?:rank|default) ?(\d{1,5})\]",  # torch and torchrun
        r"[(\[][\w :.,-]{0,60}?[_ ]TP(\d{1,5})[\w =]{0,40}[,)\]]",  # vLLM and SGLang
        r"[( ]rank=(\d{1,5}) pid=",
        r"(?:\(Worker\w{0,20}?_|:\d\d )[DP]P(\d{1,5})",
        r"^ *(\d{1,5}): ",  # srun
        r"^\[\d+,(\d{1,5})\]",  # mpirun
        r"(?i)[\[ (]rank[ =](\d{1,5})\]",
        r"(?<![^ ])rank=(\d{1,5}) ",
        r"-- Process (\d{1,5}) terminated",  # torch.multiprocessing
        r"Duplicate GPU detected : rank (\d{1,5})",  # NCCL, whose GPU number is then no guide
    )
]
_HOSTS = [
    re.compile(pattern)
    for pattern in (
        r"(?<![^ \[])(?:host|hostname|node)=" + _HOST,  # a structured logger's
        _NCCL,
        r"pid=\d+, ip=([\w.:]{1,45})\)",  # Ray
        r"\[pod/" + _HOST,  # kubectl
        r"^(?:[A-Z][a-z]{2} +\d\d? [\d:.]+|\d{4}-[\d-]+T\S+) " + _HOST + r" [\w.@-]+(?:\[\d+\])?: ",
        r"^" + _HOST + r" +\| ",  # docker compose
        r"^(?:\d{4}-\S+ )?" + _HOST_LIKE + r"(?:: | [(\[])",  # pdsh
        r"^(?!std|err|warn|info|log)([a-z]+): (?:\[rank\d|\(\w+ pid=)",
        r"^(?:\d{4}-\S+ )?\[" + _HOST_LIKE + r"[\] :]",
    )
]
# fiar and FlashInfer tell all ranks which of them failed, and an engine or launcher which died.
_BLAMED = re.compile(
    r"(?:(?:^\s*|[:;\]] |\(|tensor-parallel )[Rr]anks? |VllmWorker-|scheduler_|Process )"
    r"(\d{1,5})(?:, \d+)*(?: on " + _HOST + r")?"
    r"(?::|(?: scheduler| \(pid=\d+\))? (?:died|did|made|is dead|crashed|terminated)\b)"
)
_BLAMED_HOST = re.compile(r"\(hosts: (?:ranks? [\d, -]+: )?" + _HOST)  # of fiar's supervisor
_PID = re.compile(r"pid=(\d{1,10})")
_WORKER = re.compile(r"\((\w{1,40}) (pid=\d{1,10})[^)]{0,40}\)|\[(rank ?\d{1,5})\]")
_TIME = re.compile(r"(0?[1-9]|1[0-2])[-/]?([0-3]\d)[T ](\d\d):(\d\d):(\d\d)")
_YEAR_S = 12 * 31 * 86400  # only for comparing, so all months are long


@dataclass(frozen=True)
class Origin:
    rank: int | None = None
    host: str | None = None
    pid: int | None = None
    gpu: int | None = None  # all that NCCL's own lines give

    @classmethod
    def of(cls, line: str) -> "Origin":
        head = line[:HEAD_CHARS]
        rank, pids, nccl = _first(_RANKS, head), _PID.findall(head), re.search(_NCCL, head)
        pids += [nccl[2]] if nccl else []
        return cls(
            rank=int(rank) if rank else None,
            host=_first(_HOSTS, head),
            pid=int(pids[-1]) if pids else None,
            gpu=int(nccl[3]) if nccl else None,
        )

    @property
    def names_a_process(self) -> bool:
        return self.rank is not None or self.pid is not None

    def blaming(self, message: str) -> "Origin":
        """The rank that the message names, in place of the one that printed it."""
        head = message[:HEAD_CHARS]
        named = _BLAMED.search(head.rpartition("because of this failure")[2])
        if not named:
            return self
        if host := named[2] or _first([_BLAMED_HOST], head):
            return Origin(int(named[1]), host)
        if int(named[1]) == self.rank:
            return self
        return Origin(int(named[1]), self.host if self.rank is None else None)

    def completed(self, lines: Iterable[str]) -> "Origin":
        """With what other lines of the same process add, where they all agree."""
        if self.pid is None:
            return self
        ranks, hosts, pid = set(), set(), str(self.pid)
        for line in lines:
            other = Origin.of(line) if pid in line else Origin()
            if other.pid == self.pid and len({other.host, self.host} - {None}) < 2:
                nccl = re.search(r"NCCL INFO .{0,80}?rank (\d{1,5}) nranks", line)
                ranks.add(int(nccl[1]) if nccl and other.rank is None else other.rank)
                hosts.add(other.host)
        ranks, hosts = ranks - {None}, hosts - {None}
        return replace(
            self,
            rank=ranks.pop() if self.rank is None and len(ranks) == 1 else self.rank,
            host=hosts.pop() if self.host is None and len(hosts) == 1 else self.host,
        )


class Clock:
    """Most timestamps have no year, so each is taken to be within six months of the last."""

    def __init__(self) -> None:
        self._last_s = 1000 * _YEAR_S

    def read(self, line: str) -> int | None:
        """The line's time, as a positive number of seconds that is only good for comparing."""
        if not (stamp := _TIME.search(line, 0, HEAD_CHARS)):
            return None
        month, day, hour, minute, second = map(int, stamp.groups())
        time_s = (((month * 31 + day) * 24 + hour) * 60 + minute) * 60 + second
        self._last_s += (time_s - self._last_s + _YEAR_S // 2) % _YEAR_S - _YEAR_S // 2
        return self._last_s


def split_prefix(line: str) -> tuple[str, str]:
    prefix = _PREFIX.match(line)
    assert prefix, "it matches the empty string"
    return prefix[0], line[prefix.end() :]


def worker_name(prefix: str) -> str | None:
    """'Worker_TP3' or 'rank3', from the last such tag."""
    if not (tags := _WORKER.findall(prefix)):
        return None
    name, pid, rank = tags[-1]
    return f"{name} {pid}" if name.isalpha() else name or rank  # Ray gives all workers one name


def _first(patterns: list[re.Pattern[str]], head: str) -> str | None:
    return next((found[1] for pattern in patterns if (found := pattern.search(head))), None)
