def negate(x: float):
    return -x
