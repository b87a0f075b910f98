"""Gives a generated module a descriptor pool of its own.

In protobuf's default pool, its names would clash with those of a user's own `replay.proto`.
"""

import sys
from pathlib import Path

module = Path(sys.argv[1])
before, after = module.read_text().split("_descriptor_pool.Default()")
module.write_text(f"{before}_descriptor_pool.DescriptorPool(){after}")
