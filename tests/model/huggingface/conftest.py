import pytest
import torch


@pytest.fixture(autouse=True)
def _quiet_inference():
    pytest.importorskip("transformers").logging.disable_progress_bar()
    with torch.no_grad():
        yield
