"""The `camera` module for a function that has none of its own. It reads the group's camera."""

import io

from haizen.platforms.greengrass.worker.agent import ask


class Camera:
    def capture_image(self) -> io.BytesIO:
        """The newest frame, as an image file."""
        return io.BytesIO(ask("photo", raises=OSError))
