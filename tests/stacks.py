"""The tests that `make stacks` cannot run, because that version of a library fails without us.

Nothing is skipped on the versions that CI installs.
"""

import re
from importlib.metadata import distributions

_INSTALLED = [each.version for each in distributions(name="executorch")]
EXECUTORCH = tuple(map(int, _INSTALLED[0].split(".")[:2])) if _INSTALLED else ()

# For each version of ExecuTorch: what stands in the way, and a pattern for the ids of the tests.
OBSTACLES = {
    (1, 0): {
        "torchao 0.14 cannot rewrite patterns under torch 2.9.1": (
            r"pt2e_qat_|pt2e_reference_|dropout_that_was_left_on|batch_norm_that_survives"
        ),
        "Arm's serializer is not on PyPI": (
            r"test_arm|\[arm\]|_tosa|\[tosa\]|test_cortex_m|tables_name_arguments"
        ),
        "a pass is never given the program": r"program_seen_by_pass",
        "the committed snapshots are of what other versions built": r"test_baselines_afresh",
    },
    (1, 6): {
        "lowering refuses a weight-only layer": (
            r"twin_passes\[weight_only\]|quantize_that_only_one_side_has"
        ),
    },
}


def obstacle(test_id):
    known = OBSTACLES.get(EXECUTORCH, {})
    return next((reason for reason, pattern in known.items() if re.search(pattern, test_id)), None)
