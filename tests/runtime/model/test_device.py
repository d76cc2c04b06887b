import pytest
import torch

from hack.support.tiny import write_checkpoint
from specrelease_runtime.model.decoder import load_model


@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA starts here")
def test_a_pod_that_was_promised_a_gpu_fails_with_torchs_own_cause(monkeypatch, tmp_path):
    monkeypatch.setenv("SPECRELEASE_DEVICE", "cuda")
    with pytest.raises(ValueError, match=r"CUDA cannot start: torch \S+ says: .*(CUDA|driver)"):
        load_model(write_checkpoint(tmp_path))
