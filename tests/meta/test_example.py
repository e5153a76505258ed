import runpy
from pathlib import Path


def test_wrong_labels_get_low_weights_in_the_image_example():
    result = runpy.run_path(str(Path(__file__).parents[2] / "examples/noisy_images.py"))["main"]()
    assert result["test accuracy"] > 0.9
    assert result["mean weight of wrong labels"] < 0.3 * result["mean weight of right labels"]
