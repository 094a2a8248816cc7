import pytest

# So that a failed assertion in a helper shows its values, as one in a test does.
pytest.register_assert_rewrite(
    "tests.kills", "tests.kit", "tests.positions", "tests.sampling", "tests.trainers"
)
