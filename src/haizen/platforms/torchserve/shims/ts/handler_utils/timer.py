import functools
import sys
import time
from collections.abc import Callable
from typing import Any


def timed(func: Callable[..., Any]) -> Callable[..., Any]:
    """Records a method's time as ts_handler_NAME, if model-config.yaml has `handler: {profile: true}`."""

    @functools.wraps(func)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        context = getattr(self, "context", None)
        settings = (getattr(context, "model_yaml_config", None) or {}).get("handler")
        if context is None or not isinstance(settings, dict) or not settings.get("profile"):
            return func(self, *args, **kwargs)
        started = _now()
        result = func(self, *args, **kwargs)
        context.metrics.add_time(f"ts_handler_{func.__name__}", (_now() - started) * 1000)
        return result

    return wrapper


def _now() -> float:
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
