def add(x: float):
    return x + 100
