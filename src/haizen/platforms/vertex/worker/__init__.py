"""What runs in a worker or in a batch job: codecs, predictors and file layouts."""
