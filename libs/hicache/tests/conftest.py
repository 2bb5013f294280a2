import pytest

from tier_rig import MemoryStore, Rig


@pytest.fixture
def store():
    return MemoryStore()


@pytest.fixture
def rig(store):
    """Makes rigs that ask their store for any prefix, and closes them."""
    made = []

    def make(store=store, **options):
        made.append(Rig(store, **{"prefetch_threshold": 0} | options))
        return made[-1]

    yield make
    store.open.set()
    for each in made:
        each.tiers.close()
