"""How a check says that a promise was broken."""


class Broken(AssertionError):
    def __init__(self, promise, text):
        super().__init__(f"{promise}: {text}")
        self.promise = promise


def require(holds, promise, text):
    if not holds:
        raise Broken(promise, text() if callable(text) else text)
