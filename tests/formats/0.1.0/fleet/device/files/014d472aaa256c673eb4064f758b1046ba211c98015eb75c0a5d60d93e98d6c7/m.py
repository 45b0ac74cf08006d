def predict(x: int):
    return x * 2
