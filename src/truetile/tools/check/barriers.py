"""Finds an mbarrier whose shared memory the compiler may give to something else.

Hopper caches a barrier's state, and may write it back at any time, as when another process takes the GPU. So until a
barrier is invalidated, its bytes must hold nothing else. The compiler frees them after their last use.
"""

import re

_VALUE = r"%[\w.$-]+"
_VIEW = re.compile(rf"({_VALUE}) = ttg\.memdesc_\w+ ({_VALUE})")
_MADE, _ENDED = (re.compile(rf"ttng\.{name}_barrier ({_VALUE})") for name in ("init", "inval"))
# What the specialised warps are given, and the main warps' own work. All of that stays allocated until they all end.
_SPECIALISED = re.compile(r"ttg\.warp_specialize.*?partition0\(", re.DOTALL)


def abandons_barrier(ttgir: str) -> bool:
    """Whether some barrier is neither invalidated nor in use while the warps are specialised."""
    specialised = _SPECIALISED.search(ttgir)
    main = ttgir[: specialised.end()] if specialised else ttgir  # the partitions name their values anew
    sources = dict(_VIEW.findall(main))

    def allocation(value: str) -> str:
        return allocation(sources[value]) if value in sources else value

    kept = _ENDED.findall(main) + re.findall(_VALUE, specialised[0] if specialised else "")
    return bool(set(map(allocation, _MADE.findall(main))) - set(map(allocation, kept)))
