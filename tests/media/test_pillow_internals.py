"""These fail if Pillow changes what `pillow_internals` relies on."""

import io

import PIL.Image
import pytest
from numpy.testing import assert_array_equal

from inlaid.media.image import pillow_internals
from tests.media.makers import make_image, noise
from tests.media.test_whole_pictures import several


def test_a_loaded_image_with_more_pages_still_has_its_file():
    image = PIL.Image.open(file := io.BytesIO(several("TIFF")))
    image.load()
    assert image.fp is None
    assert pillow_internals.file_of(image) is file


def test_pillow_loads_into_an_allocated_tiff_without_its_limit(monkeypatch):
    data = make_image(picture := noise(16, 24), "TIFF")
    plain, allocated = (PIL.Image.open(io.BytesIO(data)) for _ in range(2))
    monkeypatch.setattr(PIL.Image, "MAX_IMAGE_PIXELS", 10)
    with pytest.raises(PIL.Image.DecompressionBombError):
        plain.load()
    pillow_internals.allocate_tiff(allocated)
    assert_array_equal(allocated, picture)
