"""A scikit-learn forest behind FastAPI, written for speed: one call to the model, on the event loop."""

import os

import joblib
import numpy as np
from fastapi import FastAPI
from fastapi.responses import JSONResponse

app = FastAPI()
model = joblib.load(os.environ["MODEL"])
labels = [str(each) for each in model.classes_]


# A plain def would add a hop to a thread, and the threads would only take turns on the GIL.
@app.post("/predict")
async def predict(row: list[float]) -> JSONResponse:
    scores = model.predict_proba(np.array([row], np.float32))[0].tolist()
    order = sorted(range(len(scores)), key=lambda index: -scores[index])
    return JSONResponse([{"label": labels[index], "index": index, "score": scores[index]} for index in order])
