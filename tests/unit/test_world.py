import pytest

import devshim


@pytest.mark.parametrize(
    ("variables", "kind", "words"),
    [
        ({"DEVSHIM_BACKEND": "gpu"}, ValueError, "DEVSHIM_BACKEND is 'gpu'"),
        ({"DEVSHIM_BACKEND": "xpu"}, devshim.BackendError, "not built for xpu"),
        ({"RANK": "a", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}, ValueError, "RANK is 'a'"),
    ],
)
def test_bad_variables_never_fall_back(monkeypatch, variables, kind, words):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(kind, match=words):
        devshim.device()
