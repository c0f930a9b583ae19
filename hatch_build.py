"""Leaves out the two dependencies that pip would have to compile on the installing machine.

An environment marker cannot tell musl or an old glibc from any other Linux. Without PyGraphviz,
pictures need `dot` on PATH. Without ml_dtypes, bfloat16 and float8 values cannot be read.
"""

import sys

from hatchling.metadata.plugin.interface import MetadataHookInterface
from packaging.tags import platform_tags


class Dependencies(MetadataHookInterface):
    def update(self, metadata: dict[str, object]) -> None:
        has_glibc = any(tag.startswith("manylinux_2_28_") for tag in platform_tags())
        has_wheels = has_glibc or sys.platform != "linux"
        compiled = self.config["where-wheels-exist"] if has_wheels else []
        metadata["dependencies"] = [*self.config["everywhere"], *compiled]
