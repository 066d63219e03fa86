"""One rank's device: loading the model, sizing its cache, and running steps on it."""
