"""What running a program on data showed."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TensorError:
    """One quantized tensor under one encoding. What could not be measured is None.

    An SQNR is infinite where there is no error, and minus infinity where values are not finite.
    """

    id: str
    name: str
    module: str
    local_sqnr_db: float | None
    total_sqnr_db: float | None = None
    rmse_over_scale: float | None = None
    clipped_share: float | None = None
    levels_used: int | None = None
    observed_min: float | None = None
    observed_max: float | None = None
    encoding_index: int = 0
    """Into `Tensor.encodings`."""


@dataclass(frozen=True)
class Measurement:
    tensors: tuple[TensorError, ...]
    """Worst local error first."""
    batches: int
    unmatched: tuple[str, ...] = ()
    """Ids of quantized tensors with no counterpart in the reference."""
    is_random: bool = False
    outputs: tuple[TensorError, ...] = ()
    """The accumulated error of each float output, quantized or not, given a reference."""

    @property
    def data_text(self) -> str:
        """Such as `8 batches of random data`."""
        batches = f"{self.batches:,} batch{'' if self.batches == 1 else 'es'}"
        return f"{batches} of random data" if self.is_random else batches
