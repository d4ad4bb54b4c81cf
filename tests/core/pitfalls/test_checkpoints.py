"""state_dict and torch.save."""

import pytest
import torch
from common import assert_equal, convnet, run_script, tied, with_reference

import remotetensor as rt


@pytest.mark.parametrize("build", [convnet, tied])
def test_state_dict_is_torchs_and_aliases_the_weights(build):
    model, reference = with_reference(build())
    state = model.state_dict()
    assert_equal(state, reference.state_dict())
    for name, parameter in model.named_parameters(remove_duplicate=False):
        assert state[name].data_ptr() == parameter.data_ptr()
        assert not isinstance(state[name], torch.nn.Parameter)


@pytest.mark.parametrize("keep_vars", [False, True])
@pytest.mark.parametrize("zipped", [False, True])
def test_a_saved_state_keeps_its_ties(tmp_path, keep_vars, zipped):
    state = rt.accelerate(tied()).state_dict(keep_vars=keep_vars)
    torch.save(state, tmp_path / "state.pt", _use_new_zipfile_serialization=zipped)
    loaded = torch.load(tmp_path / "state.pt", weights_only=True)
    assert_equal(loaded, tied().state_dict())
    assert loaded["0.weight"].data_ptr() == loaded["1.weight"].data_ptr()


@pytest.mark.slow
def test_a_checkpoint_opens_where_remotetensor_is_missing(tmp_path):
    torch.save(rt.accelerate(tied()).state_dict(), tmp_path / "state.pt")
    script = """
        import sys, torch
        sys.modules["remotetensor"] = None
        print(torch.load(sys.argv[1], weights_only=True)["1.weight"].tolist())
    """
    assert run_script(script, tmp_path / "state.pt").strip() == str(tied()[0].weight.tolist())
