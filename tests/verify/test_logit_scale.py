import shutil

from tests import tiny
from tests.verify.test_agreement import assert_agrees


def test_the_reference_is_given_arias_logit_scale(verify, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("aria"), tmp_path / "scaled")
    tiny.write_json(folder / "config.json", logit_scale=0.4)
    assert_agrees(verify(folder))
