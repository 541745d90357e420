"""Run by test_triton.py in a process of its own, with TRITON_INTERPRET=1."""

from tests.ops.triton_contract import TritonContract


class TestInterpreted(TritonContract):
    def test_reference_outputs(self):
        super().test_reference_outputs(cloud_count=1, query_count=4)  # the interpreter is slow
