"""Lets AddressSanitizer see the edges of temporaries, which otherwise lie side by side in one arena.

It is also a pytest plugin: `-p campaign.sanitizing`.
"""


def isolate_temporaries():
    """From now on, generated C gives each temporary an allocation of just its size, filled with NaN."""
    from symgraph.backends.c.module import CModule

    address, calls = CModule._address, CModule._calls

    def own(self):
        """With deferred updates the arena outlives the program, so it stays as it is."""
        return [] if self._deferral.commits else list(self._offsets)

    def own_address(self, buffer):
        return f"((char **)call->arena)[{own(self).index(buffer)}]" if buffer in own(self) else address(self, buffer)

    def own_calls(self):
        count, sizes = len(own(self)), "".join(f"{self._table.text(buffer.bytes)}, " for buffer in own(self))
        run = "all_steps(call, call->arrays);"
        isolated = f"""i64 bytes[] = {{{sizes}0}};
    char *blocks[{count + 1}];
    for (int k = 0; k < {count}; k++) blocks[k] = __builtin_memset(__builtin_malloc(bytes[k]), 0xFF, bytes[k]);
    call->arena = (char *)blocks;
    {run}
    for (int k = 0; k < {count}; k++) __builtin_free(blocks[k]);"""
        return [text.replace(run, isolated) for text in calls(self)]

    CModule._address, CModule._calls = own_address, own_calls


def pytest_sessionstart():
    isolate_temporaries()
