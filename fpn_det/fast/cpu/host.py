"""This machine's processor, as LLVM sees it."""

import os
from contextlib import suppress

from llvmlite import binding as llvm

NAME = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
FEATURES = os.environ.get("NUMBA_CPU_FEATURES", "")  # Numba's own switch, with which AVX2 is tested on newer processors
with suppress(RuntimeError):  # LLVM cannot list them everywhere
    FEATURES = FEATURES or llvm.get_host_cpu_features().flatten()


def has(feature: str) -> bool:
    return f"+{feature}" in FEATURES.split(",")


def target_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(NAME, FEATURES, opt=3, reloc="static", jit=True)
