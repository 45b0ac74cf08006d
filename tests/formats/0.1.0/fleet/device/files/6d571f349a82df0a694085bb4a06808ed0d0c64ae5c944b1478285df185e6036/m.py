def predict(x: int):
    return x * 3
