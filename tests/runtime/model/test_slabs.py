import torch

from specrelease_runtime.model import slabs
from specrelease_runtime.model.slabs import Slabs


def test_tensors_follow_one_another_on_cache_lines_and_keep_their_values():
    given = [torch.randn(3, 5).bfloat16(), torch.arange(7), torch.randn(4, 4).T]
    kept = list(map(Slabs().keep, given))
    assert all(map(torch.equal, given, kept))
    assert [it.data_ptr() - kept[0].data_ptr() for it in kept] == [0, 64, 128]


def test_a_full_slab_is_followed_by_another_and_a_large_tensor_stays(monkeypatch):
    monkeypatch.setattr(slabs, "_SLAB_BYTES", 1024)
    keep, given = Slabs().keep, [torch.randn(48) for _ in range(11)]
    kept = list(map(keep, given))
    assert all(map(torch.equal, given, kept))
    assert len({it.untyped_storage().data_ptr() for it in kept}) == 3
    assert all(keep(it) is it for it in (torch.randn(65), torch.empty(0, 3)))
