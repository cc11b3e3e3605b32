import torch

from tests.runs.harness import load


def test_a_run_of_the_first_release_resumes_again_and_again_under_a_corrected_preset(train, tmp_path):
    last = tmp_path / "run/last.pt"
    train(last.parent, stop_at=2)
    content = load(last)
    del content["settings"]["train"]["skip_empty_images"]
    torch.save(content, last)
    train(last.parent, "train.skip_empty_images=true", stop_at=2)
    train(last.parent, "train.skip_empty_images=true", stop_at=2)
    assert load(last)["step"] == 6
    assert load(last)["settings"]["train"]["skip_empty_images"] is False
