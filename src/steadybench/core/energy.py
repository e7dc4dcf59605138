"""What the ranks of one trial recorded of energy → its samples. A device that several ranks read counts once."""

from steadybench.core.result import DeviceEnergy, Rank


def devices(ranks: list[Rank]) -> list[tuple[DeviceEnergy, float]]:
    """Each with the seconds that it was read for. None at all unless every rank has its own."""
    if not all("energy" in rank for rank in ranks):
        return []
    found = {
        (rank["environment"].get("host"), device["id"]): (device, rank["energy"]["seconds"])
        for rank in ranks
        for device in rank["energy"]["devices"]
    }
    return list(found.values())


def _above_zero(value: float) -> list[float]:
    return [value] if value > 0 else []


def total(ranks: list[Rank]) -> list[float]:
    return _above_zero(sum(device["joules"] for device, _ in devices(ranks)))


def power(ranks: list[Rank]) -> list[float]:
    return _above_zero(sum(device["joules"] / seconds for device, seconds in devices(ranks)))


def idle_power(ranks: list[Rank]) -> list[float]:
    return _above_zero(sum(device["idle_watts"] for device, _ in devices(ranks)))


def each(ranks: list[Rank], piece: str) -> list[float]:
    """`piece` is `calls`, `samples` or `new_tokens`."""
    return [joules / count for joules in total(ranks) if (count := ranks[0]["energy"]["work"][piece])]


def above_idle(ranks: list[Rank]) -> list[float]:
    added = sum(device["joules"] - device["idle_watts"] * seconds for device, seconds in devices(ranks))
    return [joules / ranks[0]["energy"]["work"]["calls"] for joules in _above_zero(added)]
