import pytest

from semx.factors import InvalidOptionError
from semx.features.dog_sift import DogSift
from semx.training.word_counting import WordCounting


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lookup": "LSH"}, "lookup must be one of .* got 'LSH'"),
        ({"word_radius": 0}, "word_radius"),
        ({"word_radius": float("nan")}, "word_radius"),
        ({"features": DogSift(object_scales=())}, "must not be empty"),
        ({"features": DogSift(object_scales=(50, 100, 200))}, "half an octave"),
        ({"features": DogSift(object_scales=(300,))}, "between 8 and 256"),
        ({"features": DogSift(sigma=0.1)}, "sigma"),
        ({"features": DogSift(layer_count=0)}, "layer_count must be between"),
        ({"features": DogSift(layer_count=2.5)}, "layer_count must be an integer"),
    ],
)
def test_word_counting_invalid_setting_raises_before_training(settings, message):
    with pytest.raises(InvalidOptionError, match=message):
        WordCounting(**settings)
