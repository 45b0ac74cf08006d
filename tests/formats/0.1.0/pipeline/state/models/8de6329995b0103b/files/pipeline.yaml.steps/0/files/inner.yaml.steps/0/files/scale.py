def scale(x: float):
    return x * 2
