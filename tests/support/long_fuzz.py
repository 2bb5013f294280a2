"""A pytest plugin that runs only the Hypothesis tests, with ten times the examples: `pytest -p long_fuzz`."""

import hypothesis

FACTOR = 10


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if hasattr(getattr(item, "function", None), "hypothesis")]
    for test in {item.function for item in items}:
        # Hypothesis has no public way to override the settings that a test has chosen for itself.
        chosen = test._hypothesis_internal_use_settings
        test._hypothesis_internal_use_settings = hypothesis.settings(chosen, max_examples=FACTOR * chosen.max_examples)
