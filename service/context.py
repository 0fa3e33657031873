"""What the routes share."""

from anyio import CapacityLimiter

from service.jobs import Jobs
from service.metrics import Metrics
from service.settings import Settings
from service.store import Store

# Work that holds the GIL or much memory, such as reading a large request, is done a few at a time.
_HEAVY_TASKS = 4


class Context:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.metrics = Metrics()
        self.store = Store(settings.data)
        self.jobs = Jobs(settings, self.store, self.metrics)
        self.heavy = CapacityLimiter(_HEAVY_TASKS)
