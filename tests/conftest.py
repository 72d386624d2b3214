import gc


def pytest_collection_finish():
    """Each story leaves a cluster for the collector, which need not walk the test modules too."""
    gc.collect()
    gc.freeze()
