"""Without `run`, tells whether two requests came from one call that the test made.

An application that resends at once and a test that asks twice put the same traffic on the wire.
Only the stack differs: a retry has the same frame beneath the test's own.
"""

from types import CodeType, FrameType


class Invocations:
    def __init__(self) -> None:
        self.test_code: CodeType | None = None
        self._count = 0
        # Held, because the address of a frame that has been freed goes to the next one.
        self._frame: FrameType | None = None

    def behind(self, frame: FrameType | None) -> int:
        """The number of the call that led to `frame`, the application's innermost.

        0 if the test is not on the stack, or calls the SDK itself and so is the application.
        """
        beneath = None
        while frame is not None and frame.f_code is not self.test_code:
            beneath, frame = frame, frame.f_back
        if frame is None or beneath is None:
            return 0
        if beneath is not self._frame:
            self._frame, self._count = beneath, self._count + 1
        return self._count

    def forget(self) -> None:
        self._frame = None
