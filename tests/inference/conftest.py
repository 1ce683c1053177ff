import pytest

from swin_dense.cli import main
from tests.inference.perfect import PerfectModel


@pytest.fixture
def perfect(monkeypatch):
    """The model that every checkpoint loads as. Tests may change its fields."""
    model = PerfectModel()
    monkeypatch.setattr("swin_dense.inference.loading.load_model", lambda *_, **__: model)
    return model


@pytest.fixture
def predict(perfect, monkeypatch, capsys, tmp_path):
    """Runs `swin-dense predict` with that model, in `tmp_path`. Gives what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*args, ok=True):
        status = main(["predict", "perfect.pth", "--out", "out", *map(str, args)])
        printed = "".join(capsys.readouterr())
        assert (status == 0) == ok, printed
        return printed

    return run
