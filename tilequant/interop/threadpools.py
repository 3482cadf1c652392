"""Lets threadpoolctl, if it is installed, list and limit the CPU's threads as it does a BLAS's."""

import contextlib

from tilequant_kernels.cpu.runtime import thread_count


def register(version: str) -> None:
    with contextlib.suppress(ImportError):
        from threadpoolctl import LibController, register

        class Controller(LibController):
            user_api = internal_api = "tilequant"
            # threadpoolctl finds a pool by a loaded shared library. We have none of our own, and
            # NumPy's is the one that is sure to be loaded before a limit is set.
            filename_prefixes = ("_multiarray_umath",)

            def get_num_threads(self) -> int:
                return thread_count.count

            def set_num_threads(self, num_threads: int) -> None:
                thread_count.count = max(1, min(int(num_threads), thread_count.MAX_THREADS))

            def get_version(self) -> str:
                return version

        register(Controller)
