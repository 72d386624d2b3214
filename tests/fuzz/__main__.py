"""Drive one target with atheris: python -m tests.fuzz TARGET [libFuzzer's options and files].

An input that fails is saved as build/fuzz/crash-*. Give that file after the target to replay it.
"""

import sys
from pathlib import Path
from random import Random

import atheris

with atheris.instrument_imports(include=["broker"]):
    from tests.fuzz.targets import TARGETS

FINDINGS = Path("build/fuzz")

if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
    sys.exit(f"usage: python -m tests.fuzz {{{','.join(TARGETS)}}} [-max_total_time=SECONDS]")
name, *arguments = sys.argv[1:]
if all(argument.startswith("-") for argument in arguments):
    # Short inputs make few edits, so start from some long ones.
    (corpus := FINDINGS / name).mkdir(parents=True, exist_ok=True)
    for seed in range(16):
        (corpus / f"seed-{seed}").write_bytes(Random(seed).randbytes(256))
    arguments.append(str(corpus))
options = ["-max_len=512", "-timeout=30", "-print_final_stats=1", f"-artifact_prefix={FINDINGS}/"]


def run(data):
    TARGETS[name](data)


atheris.Setup([sys.argv[0], *options, *arguments], run)
atheris.Fuzz()
