"""Run a script with symgraph believing that it is on Windows or macOS: `as_another_system.py win32 script.py`.

Only symgraph's own imports are changed, because the standard library and NumPy here are built for this system.
So this finds uses of what the other system lacks, and says nothing of how that system behaves.
"""

import builtins
import runpy
import sys
from types import ModuleType

LINUX_ONLY = {
    "os": "sched_getaffinity sched_setaffinity memfd_create pipe2 posix_fadvise posix_fallocate fdatasync O_TMPFILE",
    "signal": "sigtimedwait sigwaitinfo SIGRTMIN",
}
POSIX_ONLY = {
    "os": """
        fork forkpty register_at_fork getuid geteuid getgid getegid chown fchmod killpg getpgid setsid nice uname
        sysconf statvfs getloadavg wait wait4 mkfifo pread pwrite lockf sched_yield
        O_CLOEXEC O_DIRECTORY O_NOFOLLOW O_NONBLOCK WNOHANG
    """,
    "signal": "alarm setitimer pause pthread_kill pthread_sigmask SIGALRM SIGCHLD SIGHUP SIGKILL SIGPIPE SIGUSR1",
    "time": "clock_gettime tzset",
    "_ctypes": "dlopen dlclose dlsym",
}
POSIX_MODULES = {"fcntl", "grp", "posix", "pty", "pwd", "readline", "resource", "syslog", "termios", "tty"}


class Reduced(ModuleType):
    def __init__(self, real, missing, changed):
        super().__init__(real.__name__)
        vars(self).update(changed, _real=real, _missing=missing)

    def __getattr__(self, name):
        if name in self._missing:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r} on this system")
        return getattr(self._real, name)

    def __setattr__(self, name, value):
        setattr(self._real, name, value)

    def __delattr__(self, name):
        delattr(self._real, name)


def pretend(platform):
    is_windows = platform == "win32"
    tables = [LINUX_ONLY, POSIX_ONLY] if is_windows else [LINUX_ONLY]
    changes = {"sys": {"platform": platform}, "os": {"name": "nt" if is_windows else "posix"}}
    real_import = builtins.__import__

    def import_there(name, globals=None, locals=None, fromlist=(), level=0):
        if not (globals or {}).get("__name__", "").startswith("symgraph"):
            return real_import(name, globals, locals, fromlist, level)
        if is_windows and name in POSIX_MODULES:
            raise ModuleNotFoundError(f"No module named {name!r} on this system", name=name)
        module = real_import(name, globals, locals, fromlist, level)
        missing = {word for table in tables for word in table.get(name, "").split()}
        return Reduced(module, missing, changes.get(name, {})) if missing or name in changes else module

    builtins.__import__ = import_there


if __name__ == "__main__":
    _, platform, script = sys.argv
    pretend(platform)
    runpy.run_path(script, run_name="__main__")
