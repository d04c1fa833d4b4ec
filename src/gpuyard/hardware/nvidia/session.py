"""An NVML session that lasts between the polls of one process."""

import threading

from gpuyard.model.devices import Inventory

_PATIENCE_SECONDS = 5


class Session:
    """A lasting start of NVML. NVML counts its starts, so no poll has to attach to the cards anew.

    An attached card cannot be reset, so they are let go whenever one is not well.
    """

    def __init__(self) -> None:
        self._is_open = False

    def after(self, look: Inventory) -> None:
        healths = {card.health for card in look.devices if card.vendor == "nvidia"}
        is_wanted = bool(healths) and "unhealthy" not in healths and not look.simulated
        if is_wanted == self._is_open:
            return
        import pynvml

        def change() -> None:
            try:
                (pynvml.nvmlInit if is_wanted else pynvml.nvmlShutdown)()
            except pynvml.NVMLError:
                self._is_open = False

        # The driver may be hung, which must not cost the looks at other vendors.
        self._is_open, changing = is_wanted, threading.Thread(target=change, daemon=True)
        changing.start()
        changing.join(_PATIENCE_SECONDS)
