"""Context managers that lower this process's resource limits."""

import resource
from contextlib import contextmanager


@contextmanager
def limit_resource(resource_id, soft_limit):
    original_limits = resource.getrlimit(resource_id)
    resource.setrlimit(resource_id, (soft_limit, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource_id, original_limits)


def simulate_full_disk():
    """Make every write past the first 1,000 bytes of a file fail."""
    return limit_resource(resource.RLIMIT_FSIZE, 1000)
