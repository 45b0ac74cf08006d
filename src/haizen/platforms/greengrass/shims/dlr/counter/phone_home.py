"""Programs import this to turn off the real library's usage reports. haizen's `dlr` sends none."""


class PhoneHome:
    @staticmethod
    def disable_feature() -> None:
        pass

    @staticmethod
    def is_enabled() -> bool:
        return False
