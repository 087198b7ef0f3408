"""A stand-in for the little of cuda.core that the NCCL transport uses."""


class Stream:
    def __init__(self):
        self.queued = []

    def sync(self):
        """Work happens only here, so a caller that does not wait gets wrong results."""
        while self.queued:
            self.queued.pop(0)()


class Device:
    def __init__(self, index):
        assert index == 0

    def set_current(self):
        pass

    def create_stream(self):
        return Stream()
