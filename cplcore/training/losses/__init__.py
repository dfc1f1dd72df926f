"""What a pair costs. A new loss is a module with a `PairLoss`, and a line in `LOSSES`."""

from typing import NamedTuple


class LossKind(NamedTuple):
    place: str
    nll: str = "none"  # unless --nll is given
    has_reference: bool = False  # it needs the log-probabilities of the model that training starts from
    per_token: bool = False  # its margin is between means over the answers' tokens


LOSSES = {
    "cpo": LossKind("cpo:cpo", nll="mean"),
    "dpo": LossKind("dpo:dpo", has_reference=True),
    "simpo": LossKind("simpo:simpo", per_token=True),
}
