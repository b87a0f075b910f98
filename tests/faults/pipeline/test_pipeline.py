"""A short run of the pipeline's fault test, and proof that its audit can fail."""

import pytest

from tests.faults.pipeline.audit import Audit, audit
from tests.faults.pipeline.chaos import PipelineChaos
from tests.faults.pipeline.workers import STAGES


@pytest.mark.slow
def test_every_group_is_acknowledged_once_at_each_stage(tmp_path):
    with PipelineChaos(tmp_path, seed=1) as chaos:
        result = chaos.run(kills=3)
    assert result.passed, result


def test_the_audit_finds_each_kind_of_fault():
    one = {"numbers": [0], "deliveries": [1], "whole": True, "counted": True}
    first, second, last = (
        one | {"stage": stage, "stamp": n + 1, "came_by": [n]} for n, stage in enumerate(STAGES)
    )

    def found(*leases):
        return audit([first, second, *leases], 1, 1)

    assert found(last) == Audit(1, 1, confirmed=3)
    assert found(last).passed
    assert not audit([first, second, last], 1, 2).passed
    assert found().lost == found(last | {"counted": False}).lost == 1
    assert found(last, last | {"deliveries": [2]}).doubled == 1
    assert found(last | {"counted": False}, last).doubled == 1
    assert found(last | {"whole": False}).torn == found(last | {"came_by": [9]}).torn == 1
    assert found(last, last | {"numbers": [1]}).torn == 1
