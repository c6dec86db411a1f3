"""Using a trained model: the insides of `workers.predict` and `workers.chat`."""
