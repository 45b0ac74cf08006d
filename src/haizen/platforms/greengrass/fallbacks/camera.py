"""`camera`, for a function that has none of its own: the group's camera."""

import io

from haizen.platforms.greengrass.worker.agent import ask


class Camera:
    def capture_image(self) -> io.BytesIO:
        """The newest frame, as an image file."""
        return io.BytesIO(ask("photo", raises=OSError))
