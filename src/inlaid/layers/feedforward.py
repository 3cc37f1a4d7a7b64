"""MLPs, and how the ranks that divide a layer join their results."""

from inlaid.ops import Activation, Buffer, Matrix, Norm
from inlaid.weights import Weights


class Ranks:
    """Tensor parallelism: each rank computes a partial sum of a row-parallel product."""

    def __init__(self, weights: Weights) -> None:
        self._ops, self._share = weights.ops, weights.share

    def once(self, residual: Buffer | None) -> Buffer | None:
        """The residual for the first rank alone, since the ranks' results are summed."""
        return None if self._share.rank else residual

    def all_reduce(self, partial: Buffer) -> Buffer:
        if (communicator := self._share.communicator) and self._share.ranks > 1:
            self._ops.on_host(lambda: communicator.all_reduce(partial))
        return partial


class Feedforward:
    def __init__(self, weights: Weights, up: Matrix, down: Matrix, activation: Activation) -> None:
        """`up` comes from `weights.column_parallel()`, and `down` from `weights.row_parallel()`."""
        self.ops, self.ranks = weights.ops, Ranks(weights)
        self.up, self.down, self.activation = up, down, activation
        self.working_floats = 2 * up.outputs

    @classmethod
    def gated(
        cls,
        weights: Weights,
        width: int,
        hidden: int,
        activation: Activation,
        bias: bool = False,
        scale: float = 1.0,
    ) -> "Feedforward":
        """Reads `gate_proj`, `up_proj` and `down_proj`."""
        both = {"gate_proj": hidden, "up_proj": hidden}
        up = weights.column_parallel().linear(both, width, bias=bias, gated=True)
        down = weights.row_parallel().linear({"down_proj": width}, hidden, bias=bias, scale=scale)
        return cls(weights, up, down, activation)

    def partial(self, x: Buffer, norm: Norm | None, residual: Buffer | None) -> Buffer:
        return self.ops.mlp(
            x, self.up, self.down, norm=norm, activation=self.activation, residual=residual
        )

    def __call__(self, x: Buffer, norm: Norm | None, residual: Buffer | None = None) -> Buffer:
        return self.ranks.all_reduce(self.partial(x, norm, self.ranks.once(residual)))
