"""Gives a persistent kernel its SM margin: the SMs that it leaves to transfers, and takes back with a second launch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from magi.comm.streams import observing_only, on_stream, side_stream
from magi.comm.two_level import Wait
from magi.kernels.interface import SmMargin
from magi.tensors import current_stream, switched_to


def beside(x: Tensor, sms: int, transfers: Sequence[Wait], *, ends_first: bool) -> SmMargin:
    """For a kernel on the device of `x`, beside transfers that have started.

    The second launch normally goes on a side stream, which waits for the transfers. But the next step waits for that
    launch, and so for the transfers too. A kernel that `ends_first` therefore gets the current stream: its second
    launch then follows the first, and finds no work left.
    """
    if ends_first:
        return SmMargin(sms, current_stream(x.device))
    with on_stream(side := side_stream(x.device)):
        _observe(transfers)
    return SmMargin(sms, side)


@contextmanager
def starting(
    x: Tensor, sms: int, start: Callable[[], Sequence[Wait]], *, ends_first: bool = False
) -> Iterator[SmMargin]:
    """Around a kernel between whose two launches `start` queues transfers.

    They start from the side stream, which has waited for all before the kernel, and not for the kernel. As with
    `beside`, the second launch and the next step wait for them, unless the kernel `ends_first`. The next step can then
    start with their last operation, even in one hardware queue.
    """
    main, side = current_stream(x.device), side_stream(x.device)
    side.wait_stream(main)
    outcome: list[BaseException | None] = []

    def launched() -> None:
        try:
            with switched_to(side):
                transfers = start()
                if not ends_first:
                    _observe(transfers)
            outcome.append(None)
        except BaseException as error:  # Without its second launch, the kernel would not reset its tile counter.
            outcome.append(error)

    yield SmMargin(sms, main if ends_first else side, launched)
    if not outcome:  # A stage without work launches nothing.
        launched()
        main.wait_stream(side)
    if error := outcome.pop():
        raise error


def _observe(transfers: Sequence[Wait]) -> None:
    with observing_only():
        for wait in transfers:
            wait()
