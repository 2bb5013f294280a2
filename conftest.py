import gc


def pytest_collection_modifyitems(config, items):
    """With several workers, files with a slow test go first, so that no worker is left alone with one at the end."""
    if hasattr(config, "workerinput"):
        slow = {item.path for item in items if item.get_closest_marker("slow")}
        items.sort(key=lambda item: item.path not in slow)


def pytest_collection_finish():
    """What the imports made lives to the end. Otherwise each full garbage collection walks through it."""
    gc.collect()
    gc.freeze()
