"""The instructions with which workgroups can signal to one another, and the loops that wait for a signal."""

import re
from itertools import pairwise

from ..assembly import Assembly

_ACCESS = re.compile(r"(buffer|global|flat)_(load|store|atomic)")
_POLL = re.compile(r"(buffer|global|flat)_(load.*\bsc1\b|atomic.*\bsc0\b)")
_PUBLISH = re.compile(r"(buffer|global|flat)_(store.*\bsc1\b|atomic)")


class Signals:
    """`polls` are coherent reads and `publishes` coherent writes. An atomic that returns a value does both."""

    def __init__(self, assembly: Assembly):
        code = assembly.instructions
        self.polls = {pc for pc, each in enumerate(code) if _POLL.match(each.text)}
        # With nothing to read them, such writes are only results.
        self.publishes = {pc for pc, each in enumerate(code) if self.polls and _PUBLISH.match(each.text)}
        loops = [
            set(range(assembly.labels.get(each.text.split()[-1], pc), pc))
            for pc, each in enumerate(code)
            if self.polls and re.match("s_c?branch", each.text)
        ]
        # A poll in a loop that publishes nothing else can be tried again, so a stale answer only delays it.
        self.retried = {code[pc] for loop in loops for pc in loop & self.polls if loop & self.publishes <= {pc}}
        self.returning = {code[pc] for pc in self.polls & self.publishes}
        accesses = [pc for pc, each in enumerate(code) if _ACCESS.match(each.text)]
        self.before_swap = {pc for pc, following in pairwise(accesses) if "cmpswap" in code[following].text}
