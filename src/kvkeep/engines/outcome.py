"""What a transfer came to, for an engine that must go on whatever happened."""

import logging
from concurrent.futures import Future

log = logging.getLogger("kvkeep")


def tokens_moved(transfer: Future[int]) -> int:
    """Waits for it. One that failed, say for lack of device memory, moved nothing.

    Its exception would end the request, or the engine's thread and every request in it.
    """
    if error := transfer.exception():
        log.error("kvkeep: a transfer failed, and counts as a miss", exc_info=error)
        return 0
    return transfer.result()
