"""A seeded slice of torch's own op samples. benchmarks/opinfo_sweep.py takes them all."""

import random

import opinfo
import pytest
import torch

from torchgraphviz.dialects import aten, kind_of

ONCE_WRONG = (
    *("baddbmm", "hstack", "var", "argsort", "rsub", "cos", "bool", "count_nonzero", "cfloat"),
    *("torch.ops.aten._safe_softmax.default", "nn.functional.pixel_shuffle"),
)
DRAWN = random.Random(0).sample(sorted(op.full_name for op in opinfo.op_db), 28)


@pytest.mark.parametrize("names", [ONCE_WRONG, DRAWN[:14], DRAWN[14:]], ids=["wrong", "a", "b"])
def test_no_verdict_is_wrong(names):
    counts = opinfo.sweep(opinfo.ops_named(*names), 1, ".")
    wrong = {key: n for key, n in counts.items() if key[1] not in opinfo.RIGHT[key[0]]}
    assert wrong.keys() <= {("healthy", "inconclusive")}
    assert counts["healthy", "passed"] >= max(15, 5 * counts["healthy", "inconclusive"])
    assert counts["changed", "failed"] and counts["pair", "different"]


def test_our_defaults_are_those_of_torchs_schemas():
    ours = {kind: values for kinds, values in aten.DEFAULTS.items() for kind in kinds.split()}
    compared = set()
    for schema in torch._C._jit_get_all_schemas():
        namespace, _, name = schema.name.partition("::")
        defaults = ours.get(kind_of(f"aten.{name}"), {}) if namespace == "aten" else {}
        for argument in schema.arguments:
            if argument.name in defaults and argument.has_default_value():
                value = argument.default_value
                values = value if isinstance(value, list) else [value]
                # The overloads that take padding by name say "valid" for none.
                assert set(values) <= {defaults[argument.name], "valid"}, (schema, argument.name)
                compared.add((name, argument.name))
    assert len(compared) > 100
