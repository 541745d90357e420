import pytest

from point2vec.ops import dispatch


@pytest.fixture(autouse=True)
def fresh_dispatcher(monkeypatch):
    """No test sees the user's choice of back end, or what another test made the dispatcher find."""
    monkeypatch.delenv(dispatch.ENVIRONMENT_VARIABLE, raising=False)
    forget_findings()
    yield
    forget_findings()


def forget_findings():
    dispatch.find_problem.cache_clear()
    dispatch._default_backend_name.cache_clear()
