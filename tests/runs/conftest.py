import pytest

from mafqi.training.tensorboard_logger import TensorBoardLogger


@pytest.fixture(autouse=True)
def no_picture(request, monkeypatch):
    """The closing figure takes longer than a tiny run, so only tests that ask for `picture` draw it."""
    if "picture" not in request.fixturenames:
        monkeypatch.setattr(TensorBoardLogger, "picture", lambda self: None)


@pytest.fixture
def picture():
    pass
