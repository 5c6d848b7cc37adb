"""Lets AddressSanitizer see the edges of temporaries, which otherwise lie side by side in one arena.

It is also a pytest plugin: `-p campaign.sanitizing`.
"""


def isolate_temporaries():
    """From now on, generated C gives each temporary an allocation of just its size, filled with NaN."""
    from symgraph.backends.c.module import CModule

    address, print_main = CModule._address, CModule._print_main

    def own_address(self, buffer):
        return f"own[{self.own[buffer]}]" if buffer in self.own else address(self, buffer)

    def own_main(self, body):
        self.own = {buffer: position for position, buffer in enumerate(self._offsets)}
        sizes = "".join(f"{self._table.text(buffer.bytes)}, " for buffer in self.own)
        return f"""
#include <stdlib.h>
#include <string.h>
static _Thread_local char **own;
{print_main(self, body).replace("void sg_program(", "static void run_steps(")}
void sg_program(sg_call *call) {{
    size_t bytes[] = {{{sizes}0}};
    char *blocks[{len(self.own) + 1}];
    for (int k = 0; k < {len(self.own)}; k++) {{
        if (posix_memalign((void **)&blocks[k], 64, bytes[k])) abort();
        memset(blocks[k], 0xFF, bytes[k]);
    }}
    own = blocks;
    run_steps(call);
    for (int k = 0; k < {len(self.own)}; k++) free(blocks[k]);
}}
"""

    CModule._address, CModule._print_main = own_address, own_main


def pytest_sessionstart():
    isolate_temporaries()
