"""What a pair costs. A new loss is a module with a `PairLoss`, and a line in `LOSSES`."""

LOSSES = {
    "cpo": "cpo:cpo",
}
