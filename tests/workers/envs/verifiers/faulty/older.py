def load_environment():
    raise NotImplementedError
