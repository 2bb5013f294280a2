import gc


def pytest_collection_finish():
    """What the imports made lives to the end. Otherwise each full collection walks through it, for half a second."""
    gc.collect()
    gc.freeze()
