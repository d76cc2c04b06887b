"""A profile's surface as it travels in a receipt."""

from pydantic import PositiveFloat, PositiveInt, ValidationError
from pydantic.types import NonNegativeInt

from specrelease_api.receipts import Profile
from specrelease_api.wire import Value
from specrelease_runtime.depth.profile import Point


class ProfileError(Exception):
    """The profile says nothing about this pod."""


class _Round(Value):
    batch: PositiveInt
    depth: NonNegativeInt
    seconds: PositiveFloat


class _Surface(Value):
    rounds: tuple[_Round, ...]


def write_profile(points: list[Point], hardware: str, kernel_build: str) -> Profile:
    rounds = tuple(_Round(batch=it.batch, depth=it.depth, seconds=it.seconds) for it in points)
    surface = _Surface(rounds=rounds).to_json()
    return Profile(hardware=hardware, kernel_build=kernel_build, surface=surface)


def read_profile(profile: Profile, hardware: str, kernel_build: str) -> list[Point]:
    if profile.hardware != hardware:
        raise ProfileError(f"the profile was measured on {profile.hardware}, not {hardware}")
    if profile.kernel_build != kernel_build:
        raise ProfileError(
            f"the profile was measured with kernels {profile.kernel_build}, not {kernel_build}"
        )
    try:
        surface = _Surface.model_validate(profile.surface)
    except ValidationError:
        raise ProfileError("the profile's surface is not one that this runtime wrote") from None
    return [Point(it.batch, it.depth, it.seconds) for it in surface.rounds]
