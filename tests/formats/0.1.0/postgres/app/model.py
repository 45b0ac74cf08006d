def predict(x: float):
    return x + 1
