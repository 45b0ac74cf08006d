def predict(x: float):
    return -x
