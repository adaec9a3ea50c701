class Error(Exception):
    """Why there is no transcript.

    `code` is one of the protocol's, such as `bad_audio`, or `unavailable` if the pool or the models cannot be reached.
    `retryable` says whether the same call may succeed later.
    """

    def __init__(self, message: str, code: str = "bad_request", retryable: bool = False) -> None:
        super().__init__(message)
        self.message = message
        self.code = code
        self.retryable = retryable
