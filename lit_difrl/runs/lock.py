"""Keeps a second job out of a live run's folder, and never a later one out of a dead run's."""

from __future__ import annotations

import logging
import socket
from pathlib import Path

from filelock import SoftFileLease, Timeout

from lit_difrl.errors import UserError

log = logging.getLogger(__name__)

NAME = ".lock"
LEASE_SECONDS = 20.0


def lock_folder(folder: Path) -> SoftFileLease:
    """A lease with a heartbeat, since shared file systems may not pass a lock between nodes."""
    lease = SoftFileLease(folder / NAME, lease_duration=LEASE_SECONDS)
    # On this host a dead owner is known at once, and a suspended one must keep its lease.
    local = (owner := lease.owner) and owner.hostname == socket.gethostname()
    if owner and not local:
        log.info("Waiting about %.0f s, to see whether this folder's job is alive.", LEASE_SECONDS)
    try:
        lease.acquire(timeout=0 if local else 1.1 * LEASE_SECONDS)
    except Timeout:
        who = f" (process {owner.pid} on {owner.hostname})" if (owner := lease.owner) else ""
        raise UserError(
            f"Another fit{who} is running in {folder}. Stop it first, or choose another "
            "--trainer.default_root_dir."
        ) from None
    return lease
