"""The dtypes that a batch is summed, held and returned in."""

from bwref._arrays.namespaces import Array, Namespace


class Precision:
    """For batches like ``x``. Half precision is summed in float32, and stays narrow if asked.

    That pays only under XLA, which converts inside its kernels. Elsewhere each conversion is a
    pass of its own. The batch is rounded after its mean is gone, so a large mean costs no digits.
    """

    def __init__(self, xp: Namespace, x: Array, *, narrow: bool) -> None:
        self._xp, self._given = xp, x.dtype
        half = x.dtype in xp.half_types
        self._wide = xp.float32 if half else x.dtype
        self.narrow = narrow and half and xp.engine == "xla"
        self._float16 = self.narrow and x.dtype == xp.half_types[0]
        self.unit = 2 if self._float16 else 1
        """The factor by which the held batch was scaled down, since a difference of two float16
        values can overflow."""
        self.gain = 2**0.5 if self.narrow else 1
        """A factor that is taken out of a half-precision product, and put back in float32.

        Without it, the product would be a half-precision number, and a small term added to it
        would be rounded away in every row. After the factor, the sum rounds up as often as down.
        """

    def widen(self, x: Array) -> Array:
        return self._xp.cast(x, self._wide)

    def like_input(self, x: Array) -> Array:
        return self._xp.cast(x, self._given)

    def operand(self, x: Array) -> Array:
        """A batch in the dtype that it is multiplied in."""
        return self.like_input(x) if self.narrow else self.widen(x)

    def store(self, centered: Array) -> Array:
        return self.operand(centered if self.unit == 1 else centered / self.unit)

    def load(self, held: Array) -> Array:
        return self.scaled(self.widen(held))

    def scaled(self, x: Array) -> Array:
        """``x`` times the `unit`, for what multiplies the held batch or was made from it."""
        return x if self.unit == 1 else x * self.unit

    def factor(self, x: Array) -> Array:
        """One side of a product. For float16 it is widened, since G can exceed that range."""
        return self.widen(x) if self._float16 else self.operand(x)

    def excess(self, x: Array) -> Array:
        """What rounding to half precision would take from ``x``. It carries no gradient."""
        # Adding and subtracting a large number rounds x. XLA would optimize away two casts.
        x = self._xp.stop_gradient(x)
        large = 2 ** (13 if self._float16 else 16) * x
        return x - ((large + x) - large)
