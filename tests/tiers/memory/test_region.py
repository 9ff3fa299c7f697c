import threading
import weakref

from kvkeep.tiers.memory.region import CHUNK, Region


def test_closing_undoes_a_registration_that_is_still_under_way():
    region, registered = Region(2 * CHUNK), []
    closer = threading.Thread(target=region.close)

    def pin(address, size):
        closer.start()
        closer.join(0.1)
        registered.append(address)
        return lambda: registered.remove(address)

    region.pin_with(pin)
    region.view(0, 1)
    closer.join()
    region.view(CHUNK, 1)
    assert not registered


def test_pinned_memory_stays_mapped_until_it_is_closed():
    region = Region(CHUNK)
    region.pin_with(lambda *_: lambda: None)
    region.view(0, 1)
    alive = weakref.ref(region)
    del region
    alive().close()
    assert alive() is None
