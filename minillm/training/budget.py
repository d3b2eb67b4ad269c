class Clock:
    def __init__(self, minutes): ...


def record(request, config):
    return None
