"""The cards that CUDA or HIP would give a process, by their documented rules and its variables."""

from pathlib import Path

from tests.support import nvml

PROGRAMS = Path(__file__).with_name("programs")
# They differ in memory, and no index is its card's minor number.
NVIDIA_CARDS = [
    nvml.card(index, memory_mib=(index + 1) * 20480, minor=minor, capability=(9, 0))
    for index, minor in enumerate((2, 3, 0, 1))
]
NVIDIA_IDS = [card["uuid"] for card in NVIDIA_CARDS]


def _narrowed(cards, ids, listed):
    if listed is None:
        return cards
    words = listed.split(",") if listed else []
    return [cards[int(word)] if word.isdecimal() else ids.index(word) for word in words]


def cuda_cards(env):
    """Indexes of NVIDIA_CARDS. Without that order, CUDA would count the fastest card first."""
    listed = env.get("CUDA_VISIBLE_DEVICES")
    assert "GPU-" in (listed or "") or env.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID", env
    return _narrowed(list(range(len(NVIDIA_IDS))), NVIDIA_IDS, listed)


def hip_cards(env, ids):
    """Indexes of `ids`. ROCr narrows them first, and HIP then counts among those that are left."""
    of_rocr = _narrowed(list(range(len(ids))), ids, env.get("ROCR_VISIBLE_DEVICES"))
    return _narrowed(of_rocr, ids, env.get("HIP_VISIBLE_DEVICES", env.get("CUDA_VISIBLE_DEVICES")))


def card_of_each_rank(reports):
    """A rank takes the visible card that has its local rank as its number."""
    return [cuda_cards(each["env"])[int(each["env"].get("LOCAL_RANK", 0))] for each in reports]
